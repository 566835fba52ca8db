"""Tables and plots of the runs under a folder."""

import math
from pathlib import Path
from statistics import mean
from typing import Any, cast

import matplotlib

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.data.files import REPORT_HEADING, REPORT_PAGE
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.report import plots, sheets, tables
from gen_stiefel.experiments.report.groups import (
    Group,
    batch_norm_entries,
    bucket,
    group_runs,
    stiefel_entries,
)
from gen_stiefel.experiments.runs import Run
from gen_stiefel.experiments.text import printable


def write_report(folder: Path, out: Path) -> None:
    """Print the tables of the runs under `folder`, and write them and the plots to `out`."""
    runs = [Run(path.parent) for path in sorted(folder.rglob("run.json"))]
    ended = [run for run in runs if run.result]
    if not ended:
        raise ExperimentError(f"No run under {folder} has ended ({len(runs)} begun).")
    for name, heading in {REPORT_PAGE: REPORT_HEADING, **sheets.HEADINGS}.items():
        if (out / name).exists() and not (out / name).read_bytes().startswith(heading.encode()):
            raise ExperimentError(
                f"{out / name} is not one of these reports. Choose another --out."
            )

    groups = sorted(group_runs(ended), key=lambda group: mean(group.errors or [math.inf]))
    tasks = [(_title(members[0]), members) for members in bucket(groups, _task).values()]
    tasks.sort(key=lambda task: task[0])
    stiefel, batch_norm = stiefel_entries(groups), batch_norm_entries(groups)
    every_table = [
        *(tables.overview(title, members) for title, members in tasks),
        *tables.stiefel_tables(stiefel),
        *tables.batch_norm_tables(batch_norm),
    ]
    note = f"{len(ended)} run(s) ended. {len(runs) - len(ended)} unfinished are left out."
    sections = [REPORT_HEADING, note]
    for table in every_table:
        if table.rows:
            table.show()
            sections.append(table.markdown())

    with matplotlib.rc_context(cast("Any", plots.STYLE)):
        figures = [*plots.stiefel_figures(stiefel), *plots.batch_norm_figures(batch_norm)]
        for number, (title, members) in enumerate(tasks, 1):
            if finished := [group for group in members if group.results]:
                figures.append((f"errors-{number}", plots.errors(title, finished)))
                figures.append((f"curves-{number}", plots.curves(title, finished)))
        sections += [f"## {name}\n\n![{name}]({name}.png)" for name, _ in figures]
        # The page comes first, since it is what marks the plots as ours.
        texts = {REPORT_PAGE: "\n\n".join(sections) + "\n", **sheets.sheets(groups, ended)}
        out.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (out / name).write_text(text, encoding="utf-8")
        for name, figure in figures:
            figure.savefig(out / f"{name}.png")
    console.print(f"{note} {', '.join(texts)} and {len(figures)} plots are in {out}")


def _task(group: Group) -> tuple[object, ...]:
    """Groups share a table only if their errors can be compared."""
    settings = group.settings
    sizes = settings.epochs, settings.train_size, settings.validation_size, settings.width
    return settings.data, group.images, settings.network, settings.image_size, *sizes


def _title(group: Group) -> str:
    settings = group.settings
    network = f"{settings.network} (width {settings.width})" if settings.width else settings.network
    parts = [f"{network} on {settings.data_name}", f"{settings.epochs} epochs"]
    if settings.train_size:
        parts.append(f"{settings.train_size:,} training images")
    if settings.validation_size:
        parts.append(f"{settings.validation_size:,} held out")
    if group.images:
        parts.append(f"images {group.images}")
    return printable(", ".join(parts))

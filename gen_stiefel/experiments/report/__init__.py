"""Tables and plots of the runs under a folder."""

import math
from pathlib import Path
from statistics import mean
from typing import Any, cast

import matplotlib
import rich.box
import rich.table

from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.errors import ExperimentError
from gen_stiefel.experiments.report import plots, tables
from gen_stiefel.experiments.report.groups import (
    Group,
    batch_norm_entries,
    bucket,
    group_runs,
    stiefel_entries,
)
from gen_stiefel.experiments.runs import Run

_HEADING = "# Report of gen-stiefel runs"


def write_report(folder: Path, out: Path) -> None:
    """Print the tables of the runs under `folder`, and write them and the plots to `out`."""
    runs = [Run(path.parent) for path in sorted(folder.rglob("run.json"))]
    ended = [run for run in runs if run.result]
    if not ended:
        raise ExperimentError(f"No run under {folder} has ended ({len(runs)} begun).")
    page = out / "report.md"
    if page.exists() and not page.read_bytes().startswith(_HEADING.encode()):
        raise ExperimentError(f"{page} is not one of these reports. Choose another --out.")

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
    sections = [_HEADING, note]
    for table in every_table:
        if table.rows:
            _show(table)
            sections.append(table.markdown())

    out.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(cast("Any", plots.STYLE)):
        figures = [*plots.stiefel_figures(stiefel), *plots.batch_norm_figures(batch_norm)]
        for number, (title, members) in enumerate(tasks, 1):
            if finished := [group for group in members if group.results]:
                figures.append((f"errors-{number}", plots.errors(title, finished)))
                figures.append((f"curves-{number}", plots.curves(title, finished)))
        for name, figure in figures:
            figure.savefig(out / f"{name}.png")
            sections.append(f"## {name}\n\n![{name}]({name}.png)")
    page.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    console.print(f"{note} The tables and {len(figures)} plots are in {page}")


def _task(group: Group) -> tuple[object, ...]:
    """Groups share a table only if their errors can be compared."""
    settings = group.settings
    sizes = settings.epochs, settings.train_size, settings.validation_size, settings.width
    return settings.data, settings.network, settings.image_size, *sizes


def _title(group: Group) -> str:
    settings = group.settings
    network = f"{settings.network} (width {settings.width})" if settings.width else settings.network
    parts = [f"{network} on {settings.data_name}", f"{settings.epochs} epochs"]
    if settings.train_size:
        parts.append(f"{settings.train_size:,} training images")
    if settings.validation_size:
        parts.append(f"{settings.validation_size:,} held out")
    return ", ".join(parts)


def _show(table: tables.Table) -> None:
    columns = (rich.table.Column(name, overflow="fold") for name in table.columns)
    view = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, collapse_padding=True)
    for row in table.body:
        view.add_row(*row)
    console.print(table.title, style="bold")
    console.print(view, soft_wrap=False)

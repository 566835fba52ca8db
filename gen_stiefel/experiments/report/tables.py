"""A table of all runs, and the papers' tables."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, median, stdev

import rich.box
import rich.table
from rich.cells import cell_len

from gen_stiefel.experiments import papers
from gen_stiefel.experiments.console import console
from gen_stiefel.experiments.report.groups import Entry, Group, bucket, labels
from gen_stiefel.experiments.text import printable


@dataclass(frozen=True)
class Table:
    """Rows of plain text by column name. Columns that are empty throughout are left out."""

    title: str
    rows: list[dict[str, str]]

    @property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]

    @property
    def body(self) -> list[list[str]]:
        columns = self.columns
        return [[row.get(name, "") for name in columns] for row in self.rows]

    def markdown(self) -> str:
        header = [escape(name) for name in self.columns]
        rows = [header, ["---"] * len(header), *([escape(c) for c in row] for row in self.body)]
        return "\n".join([f"## {escape(self.title)}\n", *(f"| {' | '.join(r)} |" for r in rows)])

    def show(self) -> None:
        view = rich.table.Table(box=rich.box.SIMPLE_HEAD, padding=0)
        for name, *cells in zip(self.columns, *self.body, strict=True):
            # Lines break between words only, even if the table then runs past the terminal's edge.
            view.add_column(name, min_width=max(map(cell_len, " ".join([name, *cells]).split())))
        for row in self.body:
            view.add_row(*row)
        console.print(self.title, style="bold")
        console.print(view, soft_wrap=False, crop=False)


def escape(text: str) -> str:
    """`text` on one line, with nothing that Markdown would act on."""
    return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", printable(" ".join(text.split())))


def overview(title: str, groups: Sequence[Group]) -> Table:
    """One row for each group."""
    rows = []
    for group, label in zip(groups, labels(groups), strict=True):
        row = {"Method": label, "Rate": f"{group.settings.lr:g}", "Runs": str(len(group.results))}
        if group.results:
            row |= {
                f"{group.split.capitalize()} error, %": _mean_and_deviation(group.errors),
                "Training loss": f"{mean(result['train_loss'] for result in group.results):.4f}",
                "Constraint error": _largest(group, "constraint_error", ".1e"),
                "cond(S)": _largest(group, "condition", ".3g"),
                "Epoch, s": f"{median(group.epoch_seconds()):.2f}",
            }
        rows.append(row | {"Diverged": str(group.diverged or "")})
    return Table(title, rows)


def stiefel_tables(entries: Sequence[Entry]) -> Iterator[Table]:
    """Tables 1 and 2 of the generalized Stiefel paper."""
    yield _pivot(
        "Generalized Stiefel paper, Table 1: test error in %, mean ± deviation",
        entries,
        row=lambda e: {"Network": e.cell[1], "Method": e.cell[2]},
        column=lambda e: e.group.settings.data_name,
        text=lambda e: _cell(
            e, _mean_and_deviation(e.group.errors), e.published(papers.STIEFEL_ERRORS)
        ),
    )
    rows = []
    for entry in entries:
        group, row = entry.group, _name(entry) | {"Changes": entry.changes}
        ours = {
            "Cayley epoch, s": group.epoch_seconds(searching=False),
            "Search epoch, s": group.epoch_seconds(searching=True),
            "Whole run, h": [result["seconds"] / 3600 for result in group.results],
        }
        theirs = entry.published(papers.STIEFEL_TIMES) or (None, None, None)
        for (name, values), published in zip(ours.items(), theirs, strict=True):
            row[name] = _beside(f"{mean(values):.4g}", published) if values else ""
        rows.append(row)
    yield Table("Generalized Stiefel paper, Table 2: training time (it used an RTX 3080)", rows)


def batch_norm_tables(entries: Sequence[Entry]) -> Iterator[Table]:
    """Tables 1 to 3 of the batch-norm paper."""

    def text(entry: Entry) -> str:
        published = entry.published(papers.BATCH_NORM_ERRORS)
        return _cell(entry, f"{median(entry.group.errors):.2f}", published and f"{published:.2f}")

    for number in (1, 2):
        yield _pivot(
            f"Batch-norm paper, Table {number}: test error in %, median",
            [entry for entry in entries if (entry.cell[0] == "svhn-extra") == (number == 2)],
            row=lambda e: {"Network": e.cell[1]},
            column=lambda e: f"{e.group.settings.data_name}, {e.cell[2]}",
            text=text,
        )
    proposed = [entry for entry in entries if entry.cell[2] != "sgd" and not entry.variant]
    rows = []
    for rivals in bucket(proposed, lambda entry: entry.cell[0]).values():
        best = min(rivals, key=lambda entry: min(entry.group.errors))
        error = _cell(best, f"{min(best.group.errors):.2f}", best.published(papers.BATCH_NORM_BEST))
        rows.append(_name(best) | {"Changes": best.changes, "Test error, %": error})
    yield Table("Batch-norm paper, Table 3: the best run of SGD-G or Adam-G", rows)


def _pivot(
    title: str,
    entries: Sequence[Entry],
    row: Callable[[Entry], dict[str, str]],
    column: Callable[[Entry], str],
    text: Callable[[Entry], str],
) -> Table:
    lines = bucket(entries, lambda entry: (*row(entry).items(), ("Changes", entry.changes)))
    return Table(
        title, [dict(head) | {column(e): text(e) for e in line} for head, line in lines.items()]
    )


def _name(entry: Entry) -> dict[str, str]:
    settings = entry.group.settings
    return {"Data": settings.data_name, "Network": settings.network, "Method": settings.method}


def _cell(entry: Entry, ours: str, published: object) -> str:
    diverged = f", {entry.group.diverged} diverged" if entry.group.diverged else ""
    return _beside(f"{ours} (n={len(entry.group.results)}{diverged})", published)


def _beside(ours: str, published: object) -> str:
    return ours if published is None else f"{ours}; paper: {published}"


def _mean_and_deviation(values: Sequence[float]) -> str:
    return f"{mean(values):.2f}" + (f" ± {stdev(values):.2f}" if len(values) > 1 else "")


def _largest(group: Group, name: str, style: str) -> str:
    values = [result[name] for result in group.results if result.get(name) is not None]
    return format(max(values), style) if values else ""

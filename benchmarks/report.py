"""The benchmark's data file and chart."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.timing import Case

Row = dict[str, str]
_CHARTED = ["POGO, SGD", "geoopt QR, SGD", "the paper's iteration"]


def record(out: Path, suite: str, case: Case, measured: dict[str, Any], machine: str) -> list[Row]:
    """Print a case's times, put them in the data file, and return all that it holds."""
    rows = list(_rows_of(suite, case, measured, machine))
    print(f"{suite}: {case.name}")
    for row in rows:
        remarks = f"{row['speed-up over']}  {row['note']}"
        print(f"  {row['contender']:<30}{row['milliseconds']:>9} ms  {remarks}", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    return _update(out / "results.csv", rows)


def _rows_of(suite: str, case: Case, measured: dict[str, Any], machine: str) -> Iterator[Row]:
    for name, own in measured.items():
        rivals = (rival for rival in case.rivals.get(name, []) if rival in measured)
        ratios = (f"{measured[rival]['seconds'] / own['seconds']:.2f}× {rival}" for rival in rivals)
        yield {
            "suite": suite,
            "input": case.name,
            "contender": name,
            "milliseconds": f"{1e3 * own['seconds']:.5g}",
            "speed-up over": "; ".join(ratios),
            "peak MB": f"{own['peak_bytes'] / 1e6:.1f}" if "peak_bytes" in own else "",
            "constraint error": "" if own.get("error") is None else f"{own['error']:.0e}",
            "note": own.get("note", ""),
            "machine": machine,
        }


def _update(path: Path, new: list[Row]) -> list[Row]:
    """Replace the rows of these cases in the data file, and return all that it holds."""
    replaced = {(row["suite"], row["input"]) for row in new}
    old = csv.DictReader(path.read_text("utf-8").splitlines()) if path.exists() else []
    rows = [*(row for row in old if (row["suite"], row["input"]) not in replaced), *new]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(new[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return rows


def chart(rows: list[Row]) -> Figure:
    """Draw the `stiefel` suite's rows."""
    times = {(row["input"], row["contender"]): float(row["milliseconds"]) for row in rows}
    inputs = list(dict.fromkeys(row["input"] for row in rows))
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(inputs)), layout="constrained")
    axes = figure.subplots()
    for slot, rival in enumerate(_CHARTED):
        ratios = {
            place + 0.27 * (slot - 1): times[name, rival] / times[name, "CayleySGD"]
            for place, name in enumerate(inputs)
            if (name, rival) in times
        }
        bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], 0.25, left=1, label=rival)
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(inputs)), inputs)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.use_sticky_edges = False
    axes.margins(x=0.1)  # room for the labels
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlabel("their time ÷ CayleySGD's time (left of 1×, we lose)")
    axes.set_title(f"One optimizer step in float32\n{rows[0]['machine']}", fontsize="medium")
    axes.legend(loc="lower right")
    return figure

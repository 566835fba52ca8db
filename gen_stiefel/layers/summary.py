"""What `constrain` did to each weight."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass

from gen_stiefel.layers.memory import COPIES_WHILE_LEARNED, format_bytes
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.overlaps import LEARNABLE

_MOST_ROWS = 40


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table, in which a large model's repeated layers share a row.

    Attributes:
        layouts: how each weight that was taken is read as points, or each of its unequal blocks.
        moved: how far each moved, relative to its former norm.
        skipped: the reason for every other weight matrix.
        share: the part of all weight matrices' entries that was taken.
    """

    manifold: str
    overlap: str
    layouts: dict[str, Layout | tuple[Layout, ...]]
    overlap_bytes: dict[str, int]
    moved: dict[str, float]
    keeps_gram: bool
    share: float
    skipped: dict[str, str]

    @property
    def constrained(self) -> list[str]:
        """The names of the weights that were taken."""
        return list(self.layouts)

    def __repr__(self) -> str:
        texts = {name: self._describe(name) for name in self.layouts}
        texts |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        rows = {}
        for label, names in _grouped(texts, self.layouts).items():
            shapes = {texts[name] for name in names}
            text = texts[names[0]] if len(shapes) == 1 else label[1] or f"{len(shapes)} shapes"
            count = f" ({len(names)}×)" if len(names) > 1 else ""
            rows[label] = (label[0] or "(model)") + count, text + self._describe_moves(names)
        width = max(len(name) for name, _ in rows.values())
        lines = [
            f"Constrained {len(self.layouts)} of {len(texts)} weight matrices "
            f"({self.share:.0%} of their entries) to {self.manifold}",
            *(f"  {name:<{width}}  {text}" for name, text in rows.values()),
        ]
        if any("one matrix, by columns" in text for text in texts.values()):
            lines.append("If one matrix fuses several projections, a view can cut it.")
        if self.overlap in LEARNABLE:
            total = sum(self.overlap_bytes.values())
            lines.append(
                f"The {self.overlap} overlap takes {format_bytes(total)}, and about "
                f"{format_bytes(total * COPIES_WHILE_LEARNED)} while it is learned."
            )
        return "\n".join(lines)

    def _describe(self, name: str) -> str:
        layout, cost = self.layouts[name], self.overlap_bytes[name]
        overlap = f", overlap {format_bytes(cost)}" if cost else ""
        if isinstance(layout, tuple):
            sizes = ", ".join(f"{part.n}×{part.p}" for part in layout)
            return f"{sum(part.blocks for part in layout)} blocks of n×p = {sizes}{overlap}"
        mixed = " interleaved" if layout.interleaved > 1 else ""
        blocks = f"{layout.blocks}{mixed} blocks" if layout.blocks > 1 else "one matrix"
        columns = ", by columns" if layout.transposed else ""
        return f"n = {layout.n}, p = {layout.p}, {blocks}{columns}{overlap}"

    def _describe_moves(self, names: list[str]) -> str:
        moves = [self.moved[name] for name in names if name in self.moved]
        if not moves:
            return ""
        if self.keeps_gram:
            return ", Gram matrix kept"
        ends = (
            "from zero" if end == float("inf") else f"{end:.0%}" for end in (min(moves), max(moves))
        )
        return f", moved {' to '.join(dict.fromkeys(ends))}"


def _grouped(texts: dict[str, str], taken: Container[str]) -> dict[tuple[str, str], list[str]]:
    """Gather names under (label, text), ever more coarsely until the table is short."""

    def family(name: str) -> str:
        return re.sub(r"\d+", "*", name)

    def reason(name: str) -> str:
        return texts[name].partition(", but")[0] if name not in taken else ""

    keys: list[Callable[[str], tuple[str, str]]] = [
        lambda name: (name, texts[name]),
        lambda name: (family(name), texts[name]),
        lambda name: (family(name), reason(name)),
        lambda name: ("*." + ".".join(family(name).split(".")[-2:]), reason(name)),
    ]
    for key in keys:
        groups: dict[tuple[str, str], list[str]] = {}
        for name in texts:
            groups.setdefault(key(name), []).append(name)
        if len(groups) <= _MOST_ROWS:
            break
    return {
        (names[0] if len(names) == 1 else label, text): names
        for (label, text), names in groups.items()
    }

"""Runs that differ only in their seed, and where such groups fall in the papers' tables."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gen_stiefel.experiments import papers
from gen_stiefel.experiments.runs import Record, Run
from gen_stiefel.experiments.settings import Settings
from gen_stiefel.experiments.text import printable

# A run that departs from a paper in these alone still goes in its tables, with that noted.
_SCALE = ("epochs", "train_size", "precision", "bn_momentum", "processes", "images")
_VARIANTS = ("gradient", "manifold_momentum", "weight_decay", "orthogonality_penalty")


@dataclass(frozen=True)
class Group:
    """The finished runs of one setting, with each one's result and metrics."""

    settings: Settings
    processes: int
    images: str | None
    """A checksum, where other runs had other images under the same name."""
    results: list[Record]
    histories: list[list[Record]]
    diverged: int

    @property
    def split(self) -> str:
        return "validation" if self.settings.validation_size else "test"

    @property
    def errors(self) -> list[float]:
        """Each run's last error, in %."""
        return [100 * result[f"{self.split}_error"] for result in self.results]

    @property
    def choices(self) -> dict[str, Any]:
        return asdict(self.settings) | {"processes": self.processes, "images": self.images}

    def epoch_seconds(self, searching: bool | None = None) -> list[float]:
        """The length of every epoch, or of those inside or outside the search."""
        epochs = (record for history in self.histories for record in history)
        return [record["seconds"] for record in epochs if searching in (None, record["searching"])]


def bucket[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """`items` by their keys, in order of first appearance."""
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return dict(buckets)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group runs that have ended. A copy of a run counts once."""
    groups = []
    images = _tell_images_apart(runs)
    incidental: dict[str, Any] = {"seed": 0, "train_split": None, "test_split": None}
    alike = bucket(
        runs, lambda r: (replace(r.settings, **incidental), r.description["processes"], images[r])
    )
    for shared, members in alike.items():
        by_seed = {run.settings.seed: (run.result, run) for run in members}
        ended = [(result, run) for result, run in by_seed.values() if result]
        finished = [(result, run) for result, run in ended if result["status"] == "finished"]
        results, histories = (
            [result for result, _ in finished],
            [run.metrics for _, run in finished],
        )
        groups.append(Group(*shared, results, histories, len(ended) - len(finished)))
    return groups


def _tell_images_apart(runs: Sequence[Run]) -> dict[Run, str | None]:
    def name(run: Run) -> tuple[object, ...]:
        s = run.settings
        return s.data_name, s.image_size, s.train_size, s.validation_size

    tags: dict[Run, str | None] = {}
    for namesakes in bucket(runs, name).values():
        sums = {run: run.checksum for run in namesakes}
        tags |= sums if len(set(sums.values())) > 1 else dict.fromkeys(sums)
    return tags


def spell(choices: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices.items())


def labels(groups: Sequence[Group]) -> list[str]:
    """Each group's method, with the settings that tell it from the others of that method."""
    rivals = bucket(groups, lambda group: group.settings.method)
    names = []
    for group in groups:
        others = [rival.choices for rival in rivals[group.settings.method]]
        own = {n: v for n, v in group.choices.items() if any(other[n] != v for other in others)}
        names.append(group.settings.method + (f" ({printable(spell(own))})" if own else ""))
    return names


@dataclass(frozen=True)
class Entry:
    """A group that follows a paper's protocol, apart from its scale and its variant."""

    group: Group
    scale: str
    variant: str

    @property
    def cell(self) -> papers.Cell:
        return self.group.settings.data, self.group.settings.network, self.group.settings.method

    @property
    def changes(self) -> str:
        return ", ".join(filter(None, [self.scale, self.variant]))

    def published[T](self, table: dict[papers.Cell, T]) -> T | None:
        """The paper's figure, only if it was obtained with these very settings."""
        return None if self.changes else table.get(self.cell)


def stiefel_entries(groups: Iterable[Group]) -> list[Entry]:
    return _entries(groups, papers.STIEFEL_METHODS, papers.stiefel_protocol)


def batch_norm_entries(groups: Iterable[Group]) -> list[Entry]:
    return _entries(groups, papers.BATCH_NORM_METHODS, papers.batch_norm_protocol)


def _entries(
    groups: Iterable[Group], methods: Sequence[str], protocol: Callable[[str, str, str], Settings]
) -> list[Entry]:
    entries = []
    for group in groups:
        settings = group.settings
        if settings.method not in methods or not group.results:
            continue
        expected = asdict(protocol(settings.data, settings.network, settings.method).resolved())
        # The batch-norm paper split this one network's batches over two GPUs.
        expected |= {"processes": 2 if settings.network == "wrn-40-10" else 1, "images": None}
        changes = {name: value for name, value in group.choices.items() if expected[name] != value}
        if changes.keys() <= {*_SCALE, *_VARIANTS}:
            entries.append(
                Entry(group, _spell_some(changes, _SCALE), _spell_some(changes, _VARIANTS))
            )
    return sorted(entries, key=lambda e: (e.cell[:2], methods.index(e.cell[2]), e.changes))


def _spell_some(choices: dict[str, Any], names: Collection[str]) -> str:
    return spell({name: value for name, value in choices.items() if name in names})

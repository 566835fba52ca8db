"""A coordinate search over rate and momentum, which moves outward until the best is bracketed."""

from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import NamedTuple


class Choice(NamedTuple):
    lr: float
    momentum: float


def search(loss_of: Callable[[Choice], float], start: Choice, trials: int) -> dict[Choice, float]:
    """The losses of exactly `trials` choices. A larger budget begins with the same ones."""
    places: dict[Choice, tuple[float, float]] = {start: (0, 0)}
    losses = {start: loss_of(start)}
    while len(losses) < trials:
        choice, place = next(
            (choice, place)
            for place in _neighbours(places[best(losses)], places.values())
            if (choice := _choice_at(start, *place)) not in losses
        )
        places[choice], losses[choice] = place, loss_of(choice)
    return losses


def best(losses: dict[Choice, float]) -> Choice:
    """The lowest loss wins, and among runs that all diverged the lowest rate."""
    return min(losses, key=lambda choice: (losses[choice], choice))


def edges(losses: dict[Choice, float]) -> list[str]:
    """The ways in which the best choice is at the edge of those tried, such as "highest lr"."""
    return [
        f"{word} {name}"
        for name, value, tried in zip(
            Choice._fields, best(losses), zip(*losses, strict=True), strict=True
        )
        for word, end in (("lowest", min(tried)), ("highest", max(tried)))
        if value == end and (word, value) != ("lowest", 0)  # there is no lower momentum
    ]


def _choice_at(start: Choice, lr_doublings: float, memory_doublings: float) -> Choice:
    """Momentum remembers 1/(1 − momentum) steps, so that is what doubles."""
    momentum = max(0.0, 1 - (1 - start.momentum) / 2**memory_doublings)
    return Choice(float(f"{start.lr * 2**lr_doublings:.4g}"), min(round(momentum, 4), 0.9999))


def _neighbours(
    centre: tuple[float, float], tried: Collection[tuple[float, float]]
) -> Iterator[tuple[float, float]]:
    """Those that widen the range come first, then the other nearest, then ever closer ones."""
    x, y = centre
    xs, ys = zip(*tried, strict=True)
    for step in (2.0**-halvings for halvings in count()):
        around = [(x - step, y), (x + step, y), (x, y - step), (x, y + step)]
        yield from sorted(
            around, key=lambda p: min(xs) <= p[0] <= max(xs) and min(ys) <= p[1] <= max(ys)
        )

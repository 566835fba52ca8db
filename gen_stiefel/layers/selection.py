"""Which weights `constrain` takes, and why it leaves the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from gen_stiefel.layers.hidden import not_hidden
from gen_stiefel.layers.matrices import Weight, weight_matrices
from gen_stiefel.layers.views import CONVOLUTIONS, TRANSPOSED, Layouts, View, layouts_of

Choice = str | Iterable[str] | Callable[[str, Any], bool] | None
Views = View | Mapping[str, View] | None

_PAPERS_LAYERS = (*CONVOLUTIONS, nn.Linear)
_NAMED_BY_INCLUDE = (*_PAPERS_LAYERS, *TRANSPOSED, nn.MultiheadAttention)


@dataclass
class Selection:
    """Both parts are keyed by parameter name, but by layer name for what `include` can name."""

    taken: dict[str, tuple[Weight, Layouts]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


class Chooser:
    """Takes the weights that `weights` matches, under any of their names."""

    kind = "weight matrix"

    def __init__(self, model: nn.Module, init: str | None, *, is_stiefel: bool) -> None:
        self.model, self.init, self.is_stiefel = model, init, is_stiefel
        self.matrices = weight_matrices(model)
        self.params = {name: weight.param for weight in self.matrices for name in weight.names}

    def select(self, choice: Choice, exclude: Choice, views: Views) -> Selection:
        chosen, left_out = self.choose(choice)
        excluded = _Matcher("exclude", exclude, self.excludable(exclude), self.kind)
        by_pattern = {"*": views} if isinstance(views, View) else dict(views or {})
        if not all(isinstance(view, View) for view in by_pattern.values()):
            raise TypeError("view takes a gen_stiefel.View, or a dict of them by name pattern")

        selection = Selection()
        for weight in self.matrices:
            labels = self.labels(weight)
            names = [*labels, *weight.names]
            view = next((v for p, v in by_pattern.items() if _matches_any(names, p)), View())
            reason = left_out.get(weight) or weight.obstacle()
            if excluded.matches(names):
                reason = "excluded"
            elif reason and chosen.names_exactly(names):
                raise ValueError(f"cannot constrain {labels[0]!r}: {reason}")
            elif not reason:
                try:
                    layouts = self.layouts(weight, view)
                except ValueError as error:
                    raise ValueError(f"the view does not fit {labels[0]!r}: {error}") from None
                reason = self._zeros_in_the_way(weight, layouts)
            if reason:
                selection.skipped |= dict.fromkeys(labels, reason)
            else:
                selection.taken[labels[0]] = weight, layouts
        if not selection.taken:
            # A large model has hundreds of weights, and a few reasons.
            examples = {why: name for name, why in reversed(selection.skipped.items())}
            lines = "".join(f"\n  {name or '(model)'}: {why}" for why, name in examples.items())
            raise ValueError(f"nothing to constrain:{lines or ' the model has no weight matrix'}")
        taken = {name: None for weight, _ in selection.taken.values() for name in weight.names}
        _Matcher("view", list(by_pattern), taken, "chosen weight")
        return selection

    def choose(self, choice: Choice) -> tuple[_Matcher, dict[Weight, str]]:
        """Return the choice, and the weights that it leaves out, with the reasons."""
        vectors = dict(self.model.named_parameters())
        chosen = _Matcher("weights", choice, self.params, self.kind, vectors)
        left = {w: "not chosen by weights" for w in self.matrices if not chosen.matches(w.names)}
        unusual: dict[Weight, str] = {}
        if not callable(choice):  # a predicate has been asked about each weight
            found = not_hidden(self.model, self.matrices, self.init, is_stiefel=self.is_stiefel)
            unusual = {weight: f"{what} (name it to take it)" for weight, what in found.items()}
        unusual = self.zeros(w for w in self.matrices if w not in left) | unusual
        # A pattern names an unusual weight if it matches nothing else.
        for pattern in set(chosen.patterns) - {"*"}:
            matched = [weight for weight in self.matrices if _matches_any(weight.names, pattern)]
            if all(weight in unusual for weight in matched):
                unusual |= dict.fromkeys(matched, "")
        return chosen, {w: w.obstacle() or why for w, why in unusual.items()} | left

    def zeros(self, weights: Iterable[Weight]) -> dict[Weight, str]:
        zeros = (w for w in weights if self.init is None and not w.obstacle() and w.is_zero)
        return dict.fromkeys(zeros, "all zeros (pass init to replace them)")

    def excludable(self, exclude: Choice) -> Mapping[str, Any]:
        return self.params

    def labels(self, weight: Weight) -> list[str]:
        return weight.names[:1]

    def layouts(self, weight: Weight, view: View) -> Layouts:
        shape = tuple(weight.param.shape)
        return layouts_of(shape, weight.read_as(view), is_stiefel=self.is_stiefel)

    def _zeros_in_the_way(self, weight: Weight, layouts: Layouts) -> str | None:
        if self.init == "keep" or not weight.has_values:
            return "all zeros, which a kept Gram matrix would pin" if weight.is_zero else None
        if all(layout.transposed for _, layout in layouts) and self.init in (None, "project"):
            return None  # a row of zeros then stays one
        pads = (getattr(holder.layer, "padding_idx", None) for holder in weight.holders)
        if any(pad is not None and not weight.values[pad].any() for pad in pads):
            return 'its padding row would not stay zero, as it does with init="keep"'
        return None


class PapersChooser(Chooser):
    """The preset behind `include`: it names layers, whose filters must be few enough."""

    kind = "weight matrix or layer"

    @property
    def layers(self) -> dict[str, nn.Module]:
        modules = self.model.named_modules(remove_duplicate=False)
        return {path: layer for path, layer in modules if isinstance(layer, _NAMED_BY_INCLUDE)}

    def choose(self, choice: Choice) -> tuple[_Matcher, dict[Weight, str]]:
        chosen = _Matcher("include", choice, self.layers, "convolution or linear layer")
        reasons = {}
        for weight in self.matrices:
            if choice is None:
                reason = self._left_by_default(weight)
            else:
                reason = None if chosen.matches(self.labels(weight)) else "not chosen by include"
            reasons[weight] = reason or weight.obstacle() or self._outside_the_rule(weight) or ""
        return chosen, reasons | self.zeros(w for w in self.matrices if not reasons[w])

    def excludable(self, exclude: Choice) -> Mapping[str, Any]:
        return self.params if callable(exclude) else self.params | self.layers

    def labels(self, weight: Weight) -> list[str]:
        paths = [
            f".{holder.path}".partition(".parametrizations.")[0][1:] for holder in weight.holders
        ]
        return [
            path if isinstance(self.model.get_submodule(path), _NAMED_BY_INCLUDE) else name
            for path, name in zip(paths, weight.names, strict=True)
        ]

    def layouts(self, weight: Weight, view: View) -> Layouts:
        groups = getattr(weight.holders[0].layer, "groups", 1)
        return super().layouts(replace(weight, view=View(groups)), view)

    def _left_by_default(self, weight: Weight) -> str | None:
        layer = weight.holders[0].layer
        if layer is self.model or hasattr(weight.param, "manifold"):
            return None
        if isinstance(layer, nn.Linear):
            return "linear layer (choose it with include or weights)"
        if isinstance(layer, CONVOLUTIONS) and layer.groups != 1:
            return "grouped convolution (choose it with include or weights)"
        return None

    def _outside_the_rule(self, weight: Weight) -> str | None:
        _, layer, name = weight.holders[0]
        if isinstance(layer, nn.MultiheadAttention):
            return "attention's query, key and value projections (choose them with weights)"
        if isinstance(layer, TRANSPOSED):
            return "transposed convolution (choose it with weights)"
        if name != "weight" or not isinstance(layer, _PAPERS_LAYERS):
            return "no convolution or linear layer (choose it with weights)"
        if len({holder[1:] for holder in weight.holders}) > 1:
            return "its weight is tied to another layer's (choose it with weights)"
        n, p = weight.param.shape[1:].numel(), len(weight.param) // getattr(layer, "groups", 1)
        if n < p or (n == p and not self.is_stiefel):
            needed = ">=" if self.is_stiefel else ">"
            return f"needs n {needed} p, but has n = {n} inputs for p = {p} filters"
        return None


class _Matcher:
    """Name patterns, or a predicate of (name, thing). A pattern must match something."""

    def __init__(
        self,
        argument: str,
        choice: Choice,
        things: Mapping[str, Any],
        kind: str,
        vectors: Iterable[str] = (),
    ) -> None:
        self._things = things
        self._predicate = choice if callable(choice) else None
        given = [choice] if isinstance(choice, str) else choice
        self.patterns = [] if given is None or callable(given) else list(given)
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} takes name patterns, not a {type(pattern).__name__}")
            if not _matches_any(things, pattern):
                wider = (p for p in (f"{pattern}.*", f"*{pattern}*") if _matches_any(things, p))
                hint = next((f": try {p!r}" for p in wider), "")
                hint = ", only vectors" if _matches_any(vectors, pattern) else hint
                raise ValueError(f"{argument}={pattern!r} matches no {kind}{hint}")

    def matches(self, names: list[str]) -> bool:
        if self._predicate:
            return any(self._predicate(n, self._things[n]) for n in names if n in self._things)
        return any(_matches_any(names, pattern) for pattern in self.patterns)

    def names_exactly(self, names: list[str]) -> bool:
        return any(name in self.patterns for name in names)


def _matches_any(names: Iterable[str], pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)

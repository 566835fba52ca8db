"""How each kind of weight is read as points. A new kind is one function, and one line in _KINDS."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Literal

from torch import Tensor, nn

from gen_stiefel.manifolds.blockwise import Slice
from gen_stiefel.manifolds.layout import Layout
from gen_stiefel.manifolds.weights import all_of

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
NORMALISATIONS = (nn.LayerNorm, nn.RMSNorm)  # the kinds whose weights may be matrices

type Shape = tuple[int, ...]
type Layouts = list[tuple[Callable[[Tensor], Tensor], Layout]]  # one pair, unless blocks differ


@dataclass(frozen=True)
class View:
    """How a weight is read as matrices of filters × inputs. What is left out follows the layer.

    Args:
        blocks: cut the weight into this many equal matrices, or into ones of these sizes. Each is
            a point. This replaces whatever cut the layer has.
        block_dim: the dimension that is cut.
        filter_dim: the dimension that counts filters, or outputs. All the others are inputs.
        vectors: which of those matrices' "rows" (the filters) or "columns" are the unit vectors.
            By default they are the fewer on the Stiefel manifold, and the rows on the sphere.
        interleaved: `block_dim` is this many equal runs, each with a piece of every block in turn.
        stacked: dimension 0 counts experts, and each of those is cut into `blocks`.

    Example:
        >>> heads = View(blocks=12)  # each attention head on its own
        >>> grouped_queries = View(blocks=(512, 128, 128))
        >>> head_by_head = View(blocks=3, interleaved=12)  # rows q₁ k₁ v₁ q₂ k₂ v₂ ...
    """

    blocks: int | Sequence[int] | None = None
    block_dim: int | None = None
    filter_dim: int | None = None
    vectors: Literal["rows", "columns"] | None = None
    interleaved: int | None = None
    stacked: bool | None = None

    def over(self, usual: View) -> View:
        """Return this view, with what it leaves out taken from `usual`."""
        if self.blocks is not None:
            is_by_expert = self.stacked or usual.stacked
            block_dim = (None if self.stacked else 0) if is_by_expert else usual.block_dim
            usual = replace(usual, block_dim=block_dim, interleaved=None, stacked=None)
        return replace(usual, **{k: v for k, v in asdict(self).items() if v is not None})


def layouts_of(shape: Shape, view: View, *, is_stiefel: bool) -> Layouts:
    """Return the parts of a weight with their layouts, or say why `view` does not fit it."""
    filter_dim = view.filter_dim or 0
    dims = filter_dim, filter_dim if view.block_dim is None else view.block_dim
    if not all(isinstance(dim, int) and -len(shape) <= dim < len(shape) for dim in dims):
        raise ValueError(f"{view} names a dimension that the shape {shape} does not have")
    filter_dim, dim = (dim % len(shape) for dim in dims)
    if view.stacked and 0 in (filter_dim, dim):
        raise ValueError("dimension 0 of a stack counts experts: give a filter_dim that does not")
    if view.vectors not in (None, "rows", "columns"):
        raise ValueError(f"a view's vectors are 'rows' or 'columns', not {view.vectors!r}")
    runs = 1 if view.interleaved is None else view.interleaved
    sizes = _sizes_in_a_run(shape[dim], 1 if view.blocks is None else view.blocks, runs)
    if sizes is None:
        raise ValueError(
            f"dimension {dim} of {shape} cannot be cut into {view.blocks!r} blocks"
            + (f", in {runs!r} runs" if runs != 1 else "")
        )

    def oriented(layout: Layout) -> Layout:
        layout = replace(layout, transposed=view.vectors == "columns")
        if not is_stiefel or layout.n >= layout.p:
            return layout
        if view.vectors:
            raise ValueError(
                f"{layout.p} {view.vectors} of {layout.n} entries cannot be orthonormal"
            )
        return replace(layout, transposed=True)

    experts = shape[0] if view.stacked else 1
    if len(sizes) == 1:
        return [(all_of, oriented(Layout(shape, experts, 0, filter_dim)))]
    if len(set(sizes)) == 1:
        blocks, is_stack = experts * len(sizes), bool(view.stacked)
        return [(all_of, oriented(Layout(shape, blocks, dim, filter_dim, False, runs, is_stack)))]
    # A view of an interleaved block has one more dimension, which counts the runs.
    extra = (runs,) if runs > 1 else ()
    whole = Layout(shape, experts, 0, filter_dim + len(extra) * (dim < filter_dim))
    whole = replace(whole, filter_rank=1 + len(extra) * (dim == filter_dim))
    return [
        (
            Slice(dim - len(shape), end - size, size, runs),
            oriented(replace(whole, shape=(*shape[:dim], *extra, size, *shape[dim + 1 :]))),
        )
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def _sizes_in_a_run(length: int, blocks: int | Sequence[int], runs: int) -> list[int] | None:
    def is_count(value: object) -> bool:
        return isinstance(value, int) and 1 <= value <= length

    if isinstance(blocks, int):
        blocks = [length // blocks] * blocks if is_count(blocks) else []
    if not (isinstance(blocks, Sequence) and all(map(is_count, [runs, *blocks]))):
        return None
    sizes = [size // runs for size in blocks]
    return sizes if sum(blocks) == length == sum(sizes) * runs else None


def usual_view(layer: nn.Module, name: str, shape: Shape) -> View | None:
    """Return how `layer` applies this parameter, if its type shows that to be as a linear map."""
    return next(filter(None, (kind(layer, name, shape) for kind in _KINDS)), None)


def _linear(layer: nn.Module, name: str, shape: Shape) -> View | None:
    # Hugging Face's Conv1D is a linear layer that stores its weight transposed.
    is_transposed = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
    is_linear = name == "weight" and (is_transposed or isinstance(layer, nn.Linear))
    return View(filter_dim=int(is_transposed)) if is_linear else None


def _convolution(layer: nn.Module, name: str, shape: Shape) -> View | None:
    if name == "weight" and isinstance(layer, TRANSPOSED):
        return View(layer.groups, block_dim=0, filter_dim=1)
    return View(layer.groups) if name == "weight" and isinstance(layer, CONVOLUTIONS) else None


def _gates(layer: nn.Module, name: str, shape: Shape) -> View | None:
    if name.startswith("weight_") and isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return View(1 if name.startswith("weight_hr") else shape[0] // layer.hidden_size)
    return None


def _attention(layer: nn.Module, name: str, shape: Shape) -> View | None:
    if name.endswith("_proj_weight") and isinstance(layer, nn.MultiheadAttention):
        return View(3 if name == "in_proj_weight" else 1)
    return None


def _experts(layer: nn.Module, name: str, shape: Shape) -> View | None:
    """Hugging Face's experts say how they are stored. Of any others, the side is left open."""
    if len(shape) != 3 or getattr(layer, "num_experts", None) != shape[0] or 1 in shape[1:]:
        return None
    if not hasattr(layer, "is_concatenated"):
        return View(stacked=True)
    view = View(filter_dim=2 if layer.is_transposed else 1, stacked=True)
    if name != "gate_up_proj":
        return view
    runs = 1 if layer.is_concatenated else shape[view.filter_dim or 1] // 2
    return replace(view, blocks=2, interleaved=runs)


_KINDS = (_linear, _convolution, _gates, _attention, _experts)

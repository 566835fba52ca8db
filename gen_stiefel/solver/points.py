"""Which of the user's tensors move, and in what space."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gen_stiefel._geoopt import Euclidean, Manifold
from gen_stiefel.backend.precision import is_double, require_precision
from gen_stiefel.manifolds.sphere import Sphere
from gen_stiefel.manifolds.stiefel import FrameManifold
from gen_stiefel.manifolds.weights import WeightManifold
from gen_stiefel.solver.spaces import FlatSpace, FrameSpace


class Point(NamedTuple):
    name: str  # for error messages
    tensor: Tensor
    space: FlatSpace


def moving_points(
    tensors: Sequence[Tensor], manifold: Manifold | None, whitens: bool
) -> list[Point]:
    """Check the tensors, and leave out frozen parameters such as a stored S.

    Args:
        manifold: for the tensors that carry none.
    """
    moving: dict[str, Tensor] = {}
    for index, x in enumerate(tensors):
        name = "the point" if len(tensors) == 1 else f"points[{index}]"
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        is_frozen = isinstance(x, nn.Parameter) and not x.requires_grad
        if is_frozen or not x.numel() or any(x is other for other in moving.values()):
            continue
        require_precision(x.dtype, name)
        if not x.is_leaf:
            raise ValueError(f"{name} is the result of a computation: detach it, to move it")
        if not x.isfinite().all():
            raise ValueError(f"{name} has non-finite entries (NaN or infinity)")
        moving[name] = x
    if not moving:
        raise ValueError("there are no points to move: none were given, or all are frozen")
    if len({(x.dtype.to_real(), x.device) for x in moving.values()}) > 1:
        raise ValueError("the points must share one device and one precision")

    manifolds = [getattr(x, "manifold", manifold) for x in moving.values()]
    is_used = manifold in manifolds or (_is_free(manifold) and any(map(_is_free, manifolds)))
    if manifold is not None and not is_used:
        raise ValueError("`manifold` is for points that carry none, and these carry another")
    # geoopt's wrappers make a plain tensor Euclidean, so that tag alone may stand for a lost one.
    is_meant = manifold is not None or not all(
        _is_free(getattr(x, "manifold", None)) for x in tensors
    )
    points = []
    for (name, x), own in zip(moving.items(), manifolds, strict=True):
        if not is_meant or (own is None and not isinstance(x, nn.Parameter)):  # a bias is free
            raise TypeError(
                f"{name} carries no manifold: projx, clone, detach and casts return plain tensors. "
                "Pass manifold=..., or wrap it in geoopt.ManifoldParameter(x, manifold). For "
                "numbers that are free, pass manifold=geoopt.Euclidean()."
            )
        points.append(Point(name, x, _space_of(x, name, own, whitens)))
    return points


def _is_free(manifold: Manifold | None) -> bool:
    return manifold is None or isinstance(manifold, Euclidean)


def _space_of(x: Tensor, name: str, manifold: Manifold | None, whitens: bool) -> FlatSpace:
    if _is_free(manifold):
        return FlatSpace()
    if isinstance(manifold, WeightManifold) and (extra := _more_than_a_point(manifold)):
        raise TypeError(
            f"{name} is the weight of {manifold.layer_name!r}, with {extra}, which minimize cannot "
            "move. Freeze it, or use an optimizer from gen_stiefel.optim."
        )
    if not isinstance(manifold, FrameManifold | Sphere):
        raise TypeError(f"{name} is on {manifold}, and minimize takes only gen_stiefel's manifolds")
    error = manifold.constraint_error(x).max().item()
    # This much may be the rounding of a cast or of an ill-conditioned S. A retraction removes it.
    if not error <= (1e-5 if is_double(x.dtype) else 1e-3):
        raise ValueError(
            f"{name} is off its manifold: {manifold.equation} is off by {error:.1e}. Project it "
            "first, with x.data = manifold.projx(x)."
        )
    return FrameSpace(manifold, x, whitens)


def _more_than_a_point(manifold: WeightManifold) -> str | None:
    if len(manifold.parts) > 1:
        return "unequal blocks"
    if manifold.keeps_gram:
        return 'a kept Gram matrix (init="keep")'
    return str(manifold.scale) if manifold.scale else None

"""Matrix products, where nearly all of a step's time goes."""

import torch
from torch import Tensor

from gen_stiefel.geometry.precision import needs_grad

# torch.matmul goes to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch
# also ships and which torch.compile calls through this operator, is twice as fast there.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_ONEDNN_MIN_WORK = 2**23  # multiply-adds; below this its set-up costs more than it saves
_VECTOR_WIDTH = 16  # a thinner matrix costs as much
_LONGEST_NORM = 8192
_PANEL_WIDTH = 64
_PANEL_ENTRIES = 2**20


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. A column-major `a`, such as a kernel's point, gives a column-major result."""
    if a.shape[-1] == 1:  # as in a depthwise kernel, where BLAS is all overhead
        return a * b
    if is_column_major(a):
        return _row_major_matmul(b.mT, a.mT).mT
    return _row_major_matmul(a, b)


def adjoint_product(a: Tensor, b: Tensor) -> Tensor:
    """Return aᴴb in the layout of `b`, so that multiplying by it in turn needs no transposing."""
    return matmul(b.mT, a.conj()).mT


def add_product(
    base: Tensor, a: Tensor, b: Tensor, scale: float = 1, *, overwrite: bool = False
) -> Tensor:
    """Return base + scale·a @ b. With `overwrite` it is built in `base`, with no large temporary.

    A fresh tensor of many megabytes costs more in page faults than the product that fills it.
    """
    if not overwrite:
        return matmul(a, b if scale == 1 else scale * b).add_(base)
    takes_onednn = _suits_onednn(a, b)
    if takes_onednn and base.numel() > _PANEL_ENTRIES:
        _add_panels_(base, a, b, scale)
    elif takes_onednn or base.dim() > 3 or a.shape[-1] == 1:
        base.add_(matmul(a, b), alpha=scale)
    elif base.dim() == 2:
        base.addmm_(a, b, alpha=scale)
    elif is_column_major(base):  # which baddbmm would take one matrix at a time, ten times slower
        base.mT.baddbmm_(b.mT, a.mT, alpha=scale)
    else:
        base.baddbmm_(a, b, alpha=scale)
    return base


def _add_panels_(base: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
    panels = -(-base.numel() // _PANEL_ENTRIES)
    if is_column_major(base):
        a = _column_major(a)
        panels = min(panels, -(-base.shape[-1] // _PANEL_WIDTH))
        for target, panel in zip(base.chunk(panels, -1), b.chunk(panels, -1), strict=True):
            target.add_(matmul(a, panel), alpha=scale)
    else:
        for target, panel in zip(base.chunk(panels, -2), a.chunk(panels, -2), strict=True):
            target.add_(matmul(panel, b), alpha=scale)


def in_fastest_layout(points: Tensor) -> Tensor:
    """Return a batch as it is, or column-major if its rows would not fill a vector register."""
    is_narrow = points.is_cpu and points.shape[-1] < _VECTOR_WIDTH
    return _column_major(points) if is_narrow else points


def _column_major(matrix: Tensor) -> Tensor:
    return matrix.mT.contiguous().mT


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def _row_major_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not _suits_onednn(a, b):
        return a @ b
    if b.dim() > 2:
        if a.shape[:-2] != b.shape[:-2]:
            return a @ b
        return torch.stack([_row_major_matmul(*pair) for pair in zip(a, b, strict=True)])
    # With gaps between its rows or columns, the weight would take a far slower kernel.
    weight = (b.mT.contiguous() if is_column_major(b) else b.contiguous().mT).resolve_neg()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(a, weight, None, "none", [], "")
    return product


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    rows, inner = a.shape[-2:]
    work = max(rows, _VECTOR_WIDTH) * inner * max(b.shape[-1], _VECTOR_WIDTH)
    return (
        work >= _ONEDNN_MIN_WORK
        and _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.numel() > 0
        and bool(torch.backends.mkldnn.enabled)
        and not needs_grad(a, b)
    )


def hermitian_product(a: Tensor, b: Tensor) -> Tensor:
    """Return aᴴb, given that it is Hermitian. A large one is computed below the diagonal only."""
    p = a.shape[-1]
    if p < 4 * _PANEL_WIDTH or not a.is_cpu or needs_grad(a, b):
        return adjoint_product(a, b)
    # With columns contiguous, every panel is a view.
    left = a.mH.contiguous()
    right = left.mH if b is a else _column_major(b)
    product = a.new_empty(*a.shape[:-2], p, p).mT
    for start in range(0, p, _PANEL_WIDTH):
        stop = start + _PANEL_WIDTH
        panel = matmul(left[..., start:, :], right[..., start:stop])
        product[..., start:stop, start:] = panel.mH
        product[..., start:, start:stop] = panel
    return product


def trace_inner(a: Tensor, b: Tensor) -> Tensor:
    """Return Re tr(aᴴb), shaped (..., 1, 1)."""
    if b is a and max(a.shape[-2:]) <= _LONGEST_NORM and not needs_grad(a):
        # This needs no temporary. It goes line by line, because a long norm loses digits.
        norms: Tensor = torch.linalg.vector_norm(a.mT if is_column_major(a) else a, dim=-1)
        return norms.square().sum(-1)[..., None, None]
    return (a.conj() * b).real.sum((-2, -1), keepdim=True)


def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


def minus_identity(square: Tensor) -> Tensor:
    return square - identity_like(square)

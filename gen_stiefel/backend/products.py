"""Matrix products, where nearly all of a step's time goes."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from gen_stiefel.backend.device import reads_freely
from gen_stiefel.backend.precision import for_caching, full_precision, is_half, needs_grad

_ONEDNN_MIN_WORK = 2**23  # multiply-adds; below this its set-up costs more than it saves
_VECTOR_WIDTH = 16  # a thinner matrix costs as much
_PANELS, _PANELS_FROM = 4, 256  # of a Hermitian product, and its least size for them
_TINY_ENTRIES = 2**14
# A BLAS may add up a product in one run. Rounding then grows with the run's length wherever the
# terms are alike, as in a smooth eigenvector. So longer sums than these are taken in blocks.
_LONGEST_SUM = 8192
_LONGEST_PRECISE_SUM = 256


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. A column-major `a`, such as a kernel's point, gives a column-major result."""
    if a.shape[-1] == 1:  # as in a depthwise kernel, where BLAS is all overhead
        return a * b
    if _is_tiny(a, b):
        return a.mm(b)
    if _is_column_major(a):
        return _row_major_matmul(b.mT, a.mT).mT
    return _row_major_matmul(a, b)


def add_product(base: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """Return base + scale·a @ b."""
    if _is_tiny(a, b):
        return base.addmm(a, b, alpha=scale)
    if not base.dim() == a.dim() == b.dim() <= 3 or a.shape[-1] == 1 or _suits_onednn(a, b):
        product = matmul(a, b)
        if needs_grad(base, product) or torch.compiler.is_compiling():
            return torch.add(base, product, alpha=scale)
        return torch.add(base, product, alpha=scale, out=product)
    if _is_column_major(base):  # which baddbmm would take one matrix at a time, ten times slower
        return add_product(base.mT, b.mT, a.mT, scale).mT
    return (torch.addmm if base.dim() == 2 else torch.baddbmm)(base, a, b, alpha=scale)


def adjoint_product(
    a: Tensor, b: Tensor, *, precise: bool = False, hermitian: bool = False
) -> Tensor:
    """Return aᴴb in the layout of `b`, so that multiplying by it in turn needs no transposing.

    Args:
        precise: keep the rounding from growing with n.
        hermitian: the result is known to be, so most of a large one's upper triangle is skipped.
    """
    n, p = a.shape[-2:]
    # Where products are quick, the panels' extra calls would cost more than they save.
    is_slow = precise or (reads_freely(a) and not is_half(a.dtype))
    in_panels = hermitian and p >= _PANELS_FROM and is_slow and not needs_grad(a, b)
    product = _hermitian_product if in_panels else _adjoint_product
    if n <= (_LONGEST_PRECISE_SUM if precise else _LONGEST_SUM):
        return product(a, b)
    # A block no shorter than p/2 keeps the partial sums within twice the size of `a`.
    count = -(-n // max(_LONGEST_PRECISE_SUM // 2, p // 2))
    left = _in_blocks(a, count)
    return product(left, left if b is a else _in_blocks(b, count)).mT.sum(-3).mT


def _adjoint_product(a: Tensor, b: Tensor) -> Tensor:
    return matmul(b.mT, a.conj()).mT


def _hermitian_product(a: Tensor, b: Tensor) -> Tensor:
    p = a.shape[-1]
    # With columns contiguous, every panel is a view.
    left = a.mH.contiguous()
    right = left.mH if b is a else b.mT.contiguous().mT
    product, width = a.new_empty(*a.shape[:-2], p, p).mT, -(-p // _PANELS)
    for start in range(0, p, width):
        panel = matmul(left[..., start:, :], right[..., start : start + width])
        product[..., start : start + width, start:] = panel.mH
        product[..., start:, start : start + width] = panel
    return product


def _in_blocks(matrices: Tensor, count: int) -> Tensor:
    missing = -matrices.shape[-2] % count
    if missing:
        matrices = torch.nn.functional.pad(matrices, (0, 0, 0, missing))
    return torch.unflatten(matrices, -2, (count, -1)).contiguous()


def exact_product(a: Tensor, b: Tensor | None = None) -> Tensor:
    """Return a @ b for a square `b`, or the precise aᴴa, whatever precision torch allows."""
    # A graph cannot change those settings, but an operator that it cannot see into can.
    product: Tensor = (_exact_operator if torch.compiler.is_compiling() else _exact_product)(a, b)
    return product


def _exact_product(a: Tensor, b: Tensor | None) -> Tensor:
    with full_precision(a.device):
        return adjoint_product(a, a, precise=True, hermitian=True) if b is None else matmul(a, b)


@torch.library.custom_op("gen_stiefel::exact_product", mutates_args=())
def _exact_operator(a: Tensor, b: Tensor | None) -> Tensor:
    return _exact_product(a, b).mT.contiguous().mT


@_exact_operator.register_fake
def _(a: Tensor, b: Tensor | None) -> Tensor:
    return a.new_empty(*a.shape[:-2], a.shape[-1], a.shape[-1 if b is None else -2]).mT


def trace(hermitian: Tensor) -> Tensor:
    return hermitian.flatten(-2)[..., :: hermitian.shape[-1] + 1].real.sum(-1)[..., None, None]


def trace_inner(a: Tensor, b: Tensor) -> Tensor:
    """Return Re tr(aᴴb), shaped (..., 1, 1)."""
    if b is a and max(a.shape[-2:]) <= _LONGEST_SUM and not needs_grad(a):
        # This needs no temporary. It goes line by line, because a long norm loses digits.
        norms: Tensor = torch.linalg.vector_norm(a.mT if _is_column_major(a) else a, dim=-1)
        return norms.square().sum(-1)[..., None, None]
    return (a.conj() * b).real.sum((-2, -1), keepdim=True)


def dot(u: Tensor, v: Tensor) -> Tensor:
    """Return the products of real rows, shaped (..., 1). Their rounding does not grow with n."""
    return (u * v).sum(-1, keepdim=True)


def squared_norm(u: Tensor) -> Tensor:
    """Return dot(u, u) with no temporary, at the cost of a digit or two on a very long row."""
    if torch.compiler.is_compiling() or needs_grad(u):
        return dot(u, u)
    norms: Tensor = torch.linalg.vector_norm(u, dim=-1, keepdim=True)
    return norms.square()


def solve(square: Tensor, b: Tensor) -> Tensor:
    """Return square⁻¹b. torch's own solve has a wrong second derivative in forward mode."""
    if needs_grad(square, b):
        return matmul(torch.linalg.inv_ex(square).inverse, b)
    solution: Tensor = torch.linalg.solve_ex(square, b).result
    return solution


def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


def minus_identity(square: Tensor) -> Tensor:
    return square - identity_like(square)


@lru_cache(maxsize=256)
def probes(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the same (n, 8) matrix every time, uniform in [−1, 1], sparing torch's generator."""
    uniform = np.random.default_rng(0).uniform(-1, 1, (8, n)).astype(np.float32)
    with for_caching():
        return torch.from_numpy(uniform).to(device, dtype).mT


def _is_tiny(a: Tensor, b: Tensor) -> bool:
    """Whether choosing a route would cost more than the product."""
    return a.numel() + b.numel() < _TINY_ENTRIES and a.dim() == b.dim() == 2


def _is_column_major(matrix: Tensor) -> bool:
    strides = matrix.stride()
    return strides[-2] == 1 and strides[-1] != 1


def _row_major_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not _suits_onednn(a, b) or (b.dim() > 2 and a.shape[:-2] != b.shape[:-2]):
        return a @ b
    if b.dim() > 2:
        return torch.stack([_row_major_matmul(*pair) for pair in zip(a, b, strict=True)])
    linear = _onednn_linear()
    assert linear
    # With gaps between its rows or columns, the weight would take a far slower kernel.
    return linear(
        a, (b.mT.contiguous() if _is_column_major(b) else b.contiguous().mT).resolve_neg()
    )


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    rows, inner = a.shape[-2:]
    work = max(rows, _VECTOR_WIDTH) * inner * max(b.shape[-1], _VECTOR_WIDTH)
    return (
        work >= _ONEDNN_MIN_WORK
        and reads_freely(a)
        and a.dtype == b.dtype == torch.float32
        and a.numel() > 0
        and bool(torch.backends.mkldnn.enabled)
        and not needs_grad(a, b)
        and _onednn_linear() is not None
    )


@cache
def _onednn_linear() -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return oneDNN's a @ weight.T, if it is worth having and still works as we know it.

    torch.matmul goes to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch
    also ships, is twice as fast there. The operator is private: torch.compile calls it.
    """

    def linear(a: Tensor, weight: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            a, weight, None, "none", [], ""
        )
        return product

    a = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        works = torch.equal(linear(a, a + 1), a @ (a + 1).T)
    except AttributeError, RuntimeError, TypeError:
        return None
    return linear if works and torch.backends.cpu.get_cpu_capability() == "AVX512" else None

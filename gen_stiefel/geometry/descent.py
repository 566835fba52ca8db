"""The optimizers' Cayley step, in place and in parts that stay in cache."""

from dataclasses import dataclass

from torch import Tensor

from gen_stiefel.geometry.cayley import Direction, arrive_
from gen_stiefel.geometry.chunks import batch_slices
from gen_stiefel.geometry.feasibility import restore
from gen_stiefel.geometry.overlap import Overlap
from gen_stiefel.geometry.per_point import PerPoint, clamped
from gen_stiefel.geometry.products import in_fastest_layout


@dataclass
class Descent:
    """Steps against a momentum. `q` and `iterations` are the optimizers' options."""

    overlap: Overlap
    subspace: bool
    q: float | None
    iterations: int | None

    def step_(self, x: Tensor, m: Tensor, step: PerPoint) -> Tensor:
        """Return Y(−step), which may be `x` itself. `x` is overwritten, and `m` becomes V."""
        if x.dim() == 2:
            return self._step_part_(x, m, step)
        for part in batch_slices(x):
            points, momenta = in_fastest_layout(x[part]), in_fastest_layout(m[part])
            steps = step[part] if isinstance(step, Tensor) else step
            x[part] = self._step_part_(points, momenta, steps)
            m[part] = momenta
        return x

    def _step_part_(self, x: Tensor, m: Tensor, step: PerPoint) -> Tensor:
        if self.iterations is not None:
            # The paper's iterate is returned as it is, so its start is restored instead.
            x = restore(x, self.overlap)
        direction = Direction.split(x, m, self.overlap, self.subspace, overwrite=True)
        alpha = -(step if self.q is None else clamped(step, direction.longest_step(self.q)))
        if self.iterations is not None:
            y = direction.fixed_point(alpha, self.iterations)
            direction.tangent(overwrite=True)
            return y
        c = direction.correction(alpha)
        # The midpoint must read V⊥ before that becomes V, which in turn needs X.
        for band in direction.bands():
            midpoint = band.midpoint(alpha)
            band.tangent(overwrite=True)
            arrive_(band.x.lerp_(midpoint, 2), midpoint, c)
        return restore(x, self.overlap)

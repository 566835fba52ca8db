"""A dense S that its layer rewrites in every forward pass."""

from torch import Tensor

from gen_stiefel.overlaps.dense import FixedDense
from gen_stiefel.overlaps.stored import Overlap


class RunningDense(FixedDense):
    """It is a buffer, like batch normalisation's statistics: FSDP drops a write to a parameter."""

    kind = "running_dense"

    def __init__(self, matrix: Tensor) -> None:
        Overlap.__init__(self, len(matrix), matrix)  # it has no values yet, to be checked
        (name,) = self._parameters
        del self._parameters[name]
        self.register_buffer(name, matrix)

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.buffers(recurse=False))

"""S = I, of any size."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from gen_stiefel.backend.device import Flag
from gen_stiefel.geometry.metric import EUCLIDEAN, Metric
from gen_stiefel.overlaps.stored import Overlap


class Identity(Overlap):
    kind = "identity"

    def __init__(self, S: None = None) -> None:
        super().__init__(None)

    @staticmethod
    def accepts(S: Any) -> bool:
        return S is None

    @property
    def stacking_key(self) -> Hashable:
        return self.kind

    def recall(
        self, like: Tensor, others: Sequence[Overlap] = (), is_learning: bool = False
    ) -> tuple[Metric, list[Flag]]:
        return EUCLIDEAN, []

    def as_given(self) -> None:
        return None

    def condition(self, like: Tensor) -> float:
        return 1.0

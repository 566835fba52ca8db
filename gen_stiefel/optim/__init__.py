"""The optimizers of both papers. They update plain parameters as `torch.optim` would."""

from gen_stiefel.optim.cayley import CayleyAdam, CayleySGD
from gen_stiefel.optim.grassmann import GrassmannAdam, GrassmannSGD
from gen_stiefel.optim.schedule import SearchThenTrain

__all__ = ["CayleyAdam", "CayleySGD", "GrassmannAdam", "GrassmannSGD", "SearchThenTrain"]

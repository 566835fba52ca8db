"""geoopt, imported without the torch.jit deprecation warnings that it raises."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=r".*torch\.jit\.script")
    from geoopt import Euclidean, Manifold, ManifoldParameter, ManifoldTensor
    from geoopt.utils import size2shape

__all__ = ["Euclidean", "Manifold", "ManifoldParameter", "ManifoldTensor", "size2shape"]

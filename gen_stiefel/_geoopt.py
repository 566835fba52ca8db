"""geoopt, on a torch that no longer has the `torch.jit.script` that geoopt 0.5.1 calls.

Its scripted functions are plain Python, so a decorator that does nothing can stand in. torch has
the stand-in only while geoopt needs it.
"""

from functools import cache
from unittest import mock

import torch

_unscripted = mock.patch.object(torch.jit, "script", lambda function: function, create=True)

with _unscripted:
    from geoopt import Euclidean, Manifold, ManifoldParameter, ManifoldTensor
    from geoopt.linalg import batch_linalg
    from geoopt.utils import size2shape

# The one function that scripts when it is called, for geoopt's positive definite matrices.
batch_linalg._sym_funcm_impl = cache(_unscripted(batch_linalg._sym_funcm_impl))

__all__ = ["Euclidean", "Manifold", "ManifoldParameter", "ManifoldTensor", "size2shape"]

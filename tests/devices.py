"""Stand-ins for an accelerator, built on torch's meta device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_FREE = {"_unsafe_view", "detach", "empty", "empty_like", "new_empty"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_device(tree):
    return [tensor for tensor in _tensors(tree) if tensor.device.type == "meta"]


class Launches(TorchDispatchMode):
    """Lists the operations that a device would run, views aside. A read is answered with True."""

    def __init__(self):
        super().__init__()
        self.names, self.reads = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default and _on_device(args):
            self.reads += 1
            return True
        if (kwargs or {}).get("non_blocking") and _on_device(args):  # a read that does not wait
            return torch.zeros(args[0].shape)
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if _on_device([args, result]) and not func.is_view and name not in _FREE:
            self.names.append(name)
        return result


class SinglePrecisionDevice(TorchDispatchMode):
    """Gives meta tensors real values, and two habits of Apple's MPS.

    It has no float64, and it does not mix with the host's tensors.
    """

    def __init__(self):
        super().__init__()
        self._memory = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _on_device([args, kwargs])
        if not inputs and kwargs.get("device") != torch.device("meta"):
            return func(*args, **kwargs)
        if func not in (aten._to_copy.default, aten.copy_.default):
            strays = [t for t in _tensors([args, kwargs]) if t.device.type == "cpu" and t.dim()]
            assert not (inputs and strays), f"{func} mixes devices"
        stays_on_host = kwargs.get("device") == torch.device("cpu") or (
            func is aten.copy_.default and not _on_device(args[0])
        )
        host_args, host_kwargs = tree_map(self._on_host, (args, kwargs))
        if stays_on_host or func in (aten._local_scalar_dense.default, aten.equal.default):
            assert kwargs.get("dtype") != torch.float64, "MPS casts before it copies"
            return func(*host_args, **host_kwargs)
        results = func(*args, **kwargs)
        if any(t.dtype in (torch.float64, torch.complex128) for t in _on_device(results)):
            raise TypeError("this device has no float64")
        if not func.is_view:
            values = func(*host_args, **host_kwargs)
            for result, value in zip(_tensors(results), _tensors(values), strict=True):
                if not any(result.untyped_storage() is t.untyped_storage() for t in inputs):
                    self._on_host(result).copy_(value)
        return results

    def _on_host(self, value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or value.device.type != "meta":
            return value
        storage = value.untyped_storage()
        if storage not in self._memory:
            self._memory[storage] = torch.UntypedStorage(storage.nbytes())
        view = torch.empty(0, dtype=value.dtype)
        return view.set_(self._memory[storage], value.storage_offset(), value.shape, value.stride())


class LoweredPrecision(TorchDispatchMode):
    """Drops the last bits of float32 factors as a GPU does, on any CPU, while torch allows it."""

    def __init__(self, setting, bits):
        super().__init__()
        self.setting, self.bits, self.rounded = setting, bits, 0

    def __enter__(self):
        torch.set_float32_matmul_precision(self.setting)
        return super().__enter__()

    def __exit__(self, *error):
        torch.set_float32_matmul_precision("highest")
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        on_intel = torch.backends.mkldnn.allow_tf32
        is_lowered = on_intel or torch.get_float32_matmul_precision() != "highest"
        if "mm" in func.__name__ and is_lowered and args[-1].dtype == torch.float32:
            self.rounded += 1
            whole = [t.view(torch.int32) + (1 << self.bits - 1) for t in args[-2:]]
            args = *args[:-2], *((t >> self.bits << self.bits).view(torch.float32) for t in whole)
        return func(*args, **(kwargs or {}))

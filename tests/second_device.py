"""A stand-in for a GPU: tensors that claim another device, hold real values, and refuse to mix with the CPU's."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
CROSSES_DEVICES = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        remote = cls._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=DEVICE, **layout)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _Placement.__torch_dispatch__(None, func, types, args, kwargs)


class _Placement(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        strays = [tensor.shape for tensor in tensors if not isinstance(tensor, Remote) and tensor.dim()]
        assert not (remote and strays) or func.overloadpacket.__name__ in CROSSES_DEVICES, f"{func} mixes in {strays}"
        if kwargs.get("device") is not None:
            remote, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        local_args, local_kwargs = tree_map_only(Remote, lambda tensor: tensor.local, (args, kwargs))
        result = func(*local_args, **local_kwargs)
        if func.overloadpacket.__name__.endswith("_"):
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if remote else result


@contextmanager
def second_device():
    with _Placement():
        yield DEVICE

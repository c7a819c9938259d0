"""Tensors that know whether they are on the fake GPU, so that a missing `.to()` fails as it would on a real one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

GPU = torch.device("cpu", 1)  # torch computes on it as on the CPU, and takes it for another device.
_TAKE_HOST_INDICES = ("__getitem__", "__setitem__")
_ONLY_LOOK = ("_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as")


def is_on_gpu(tensor):
    return vars(tensor).get("on_gpu", False)


def _tensors(tree):
    return [each for each in tree_flatten(tree)[0] if isinstance(each, torch.Tensor)]


def _destination(name, args, kwargs):
    """Whether the call asks for the GPU, or None if it names no device."""
    if name == "cpu":
        return False
    for each in (kwargs.get("device"), *(args[1:] if name in ("to", "type_as") else ())):
        if isinstance(each, torch.Tensor):
            return is_on_gpu(each)
        if isinstance(each, str | torch.device):
            return torch.device(each) == GPU
    return None


class Places(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, given = kwargs or {}, _tensors((args, kwargs))
        name = getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if (name, attribute) == ("__get__", "device") and is_on_gpu(args[0]):
            return GPU
        if (name, attribute) == ("__set__", "data"):
            vars(args[0])["on_gpu"] = is_on_gpu(args[1])
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        on_gpu = _destination(name, args, kwargs)
        moves = on_gpu is not None and given and on_gpu != is_on_gpu(given[0])
        if on_gpu is None:
            on_gpu = self._common_place(name, given)
        result = function(*args, **kwargs)
        if moves and result is given[0]:
            result = result.clone()
        for each in _tensors(result):
            if not any(each is old for old in given):
                vars(each)["on_gpu"] = on_gpu
        return result

    @staticmethod
    def _common_place(name, given):
        if name in ("copy_", *_ONLY_LOOK) or (name in _TAKE_HOST_INDICES and is_on_gpu(given[0])):
            return is_on_gpu(given[0])
        on_gpu = any(map(is_on_gpu, given))
        if on_gpu and any(each.ndim and not is_on_gpu(each) for each in given):  # A lone number may stay on the host.
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu, in {name}")
        return on_gpu

"""A tensor that says it is on a CUDA device, and whose operators run on a host tensor within it."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.standin import counts, devices, graphs, tf32

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The host must read a value, a size or an error code before these can return.
_WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_pinv"}
_LINALG = {"_linalg_eigh", "_linalg_svd", "linalg_pinv", "linalg_qr", "linalg_cholesky_ex"}
_LINALG |= {"_linalg_solve_ex", "linalg_solve_triangular"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Beside the pointwise operators, these take a host tensor that has no axes as a number.
_TAKING_SCALARS = _INDEXING | {"fill_", "masked_fill_", "add_", "sub_", "mul_", "div_"}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=device, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.has_kernel_for_dispatch_key(_COMPOSITE):  # these come whole in inference mode
            return operator.decompose(*args, **kwargs)
        return run(operator, *args, **kwargs)

    # The methods below would otherwise reach for the tensor's memory without any dispatch.

    def __repr__(self):
        return f"CudaTensor({self.host!r}, {self.device})"

    def __getitem__(self, key):
        return super().__getitem__(_without_lists(key))

    def __setitem__(self, key, value):
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=self.dtype)
        super().__setitem__(_without_lists(key), value)

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device} | options)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return _moved, (self.detach().cpu(), self.device)

    def __deepcopy__(self, memo):
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol")
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin


def _moved(host, device):
    return host.to(device)


torch.serialization.add_safe_globals([_moved])


def _without_lists(key):
    if isinstance(key, list):
        return torch.tensor(key, dtype=None if key else torch.long)
    return tuple(map(_without_lists, key)) if isinstance(key, tuple) else key


def on_host(value):
    return value.host if isinstance(value, CudaTensor) else value


def run(operator, /, *args, **kwargs):
    """Run an operator that takes or makes a tensor on the stand-in."""
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    named = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
    device = devices.resolve(named)
    if name not in ("copy_", "_to_copy"):
        _check_devices(operator, name, args, kwargs, tensors)
    if cause := _cause_of_wait(name, args, device):
        graphs.wait(cause)
    if name in _LINALG:
        counts.note(f"linalg:{name.lstrip('_').removeprefix('linalg_')}")

    compute = _on_the_host(operator, name, args, kwargs)
    out = compute()
    if operator.is_view:
        with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
            return _wrapped(out, device)
    counts.note("operator")
    if operator._schema.is_mutable:
        graphs.record(compute)
        return tree_map_only(torch.Tensor, lambda host: _owner(host, tensors, device), out)
    if name != "empty":  # a replay allocates nothing, and the tensor may have been resized since
        graphs.record(lambda: torch._foreach_copy_(tree_leaves(out), tree_leaves(compute())))
    return _wrapped(out, device) if device.type == "cuda" else out


def _check_devices(operator, name, args, kwargs, tensors):
    if name in _INDEXING and args[0].is_cuda:  # its indices may be on the host
        tensors = [args[0], *args[2:3], *(i for i in args[1] if i is not None and i.is_cuda)]
    takes_scalars = torch.Tag.pointwise in operator.tags or name in _TAKING_SCALARS
    written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
    places = {
        str(tensor.device)
        for tensor in tensors
        if tensor.is_cuda or tensor.ndim or tensor is written or not takes_scalars
    }
    if len(places) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got {sorted(places)}"
        )
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _cause_of_wait(name, args, device):
    if name == "copy_" and args[0].numel() and args[0].is_cuda != args[1].is_cuda:
        return "to_device" if args[0].is_cuda else "to_host"
    if name == "_to_copy" and args[0].numel() and device.type == "cpu":
        return "to_host"
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if not all(index.is_cuda for index in indices):
            return "to_device"
        if any(index.dtype == torch.bool for index in indices):
            return "mask"
    return name.lstrip("_") if name in _WAITING else None


def _on_the_host(operator, name, args, kwargs):
    """The call as a function of nothing, which a graph can repeat."""
    args, kwargs = tree_map(on_host, (args, kwargs))
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if factors := tf32.factors_to_round(name):
        return lambda: operator(
            *(tf32.rounded(arg) if place in factors else arg for place, arg in enumerate(args)),
            **kwargs,
        )
    return lambda: operator(*args, **kwargs)


def _wrapped(out, device):
    return tree_map_only(torch.Tensor, lambda host: CudaTensor(host, device), out)


def _owner(host, tensors, device):
    """The argument that an operator has written to, with any new shape that it was given."""
    tensor = next((tensor for tensor in tensors if on_host(tensor) is host), None)
    if tensor is None:
        return CudaTensor(host, device)
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with torch.no_grad():
            tensor.data = CudaTensor(host, tensor.device)
    return tensor

"""A tensor that says it is on a CUDA device, and whose operators run on a host tensor within it."""

from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.standin import (
    copies,
    counts,
    devices,
    generators,
    graphs,
    races,
    solvers,
    streams,
    tf32,
    waits,
)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LINALG = {"_linalg_eigh", "_linalg_svd", "linalg_pinv", "linalg_qr", "linalg_cholesky_ex"}
_LINALG |= {"_linalg_solve_ex", "linalg_solve_triangular", "cholesky_solve", "linalg_inv_ex"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}  # only on CUDA do these take an `out_dtype`
# Beside the pointwise operators, these take a host tensor that has no axes as a number.
_TAKING_SCALARS = waits.INDEXING | {"fill_", "masked_fill_", "add_", "sub_", "mul_", "div_"}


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

    def record_stream(self, stream):
        """The stand-in reuses no memory early."""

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
    if name == "copy_":
        return _copy(*args, **kwargs)
    tensors = _tensors_in((args, kwargs))
    named = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
    device = devices.resolve(named)
    if name == "_to_copy" and device != args[0].device:
        return _copy_to(device, *args, **kwargs)
    _check_devices(operator, name, args, kwargs, tensors)
    if cause := waits.cause(name, args, kwargs):
        streams.count_wait(cause, device)
        streams.current(device).finish()
    if name in _LINALG:
        solvers.load()
        counts.note(f"linalg:{name.lstrip('_').removeprefix('linalg_')}")

    compute = _on_the_host(operator, name, args, kwargs)
    out = compute()
    if operator.is_view:
        with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
            return _wrapped(out, device)
    counts.note("operator")
    mutable = operator._schema.is_mutable
    if "empty" not in name and torch.Tag.inplace_view not in operator.tags:  # these touch no memory
        by_shape = name.endswith("_like") or name.startswith("new_")
        read = [] if by_shape else [tensor.host for tensor in tensors if tensor.is_cuda]
        written = _written(operator, args, kwargs) if mutable else _tensors_in(out)
        races.queue(streams.current(device), read, written)

        def replay():
            races.queue(streams.current(device), read, written)
            fresh = compute()
            if written and not mutable:
                torch._foreach_copy_(written, _tensors_in(fresh))

        graphs.record(replay)
    if mutable:
        return tree_map_only(torch.Tensor, lambda host: _owner(host, tensors, device), out)
    return _wrapped(out, device) if device.type == "cuda" else out


def _copy(target, source, non_blocking=False):
    if cause := copies.cause_of_wait(target, source, non_blocking):
        streams.count_wait(cause, (target if target.is_cuda else source).device)
    counts.note("operator")
    copies.copy(target, source, waits=bool(cause))
    graphs.record(lambda: copies.copy(target, source, waits=False))
    return target


def _copy_to(place, source, *, non_blocking=False, dtype=None, memory_format=None, **_):
    """`Tensor.to` from a device. torch pins the target of a non-blocking copy to the host."""
    pinned = non_blocking and place.type == "cpu"
    like = torch.empty_like(source.host, dtype=dtype, memory_format=memory_format)
    host = like.pin_memory() if pinned else like
    return _copy(CudaTensor(host, place) if place.type == "cuda" else host, source, non_blocking)


def _tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _written(operator, args, kwargs):
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in _outputs(operator)]
    return [tensor.host for tensor in _tensors_in(given) if tensor.is_cuda]


@cache
def _outputs(operator):
    """The place and name of each argument that an operator writes to."""
    arguments = enumerate(operator._schema.arguments)
    return [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]


def _check_devices(operator, name, args, kwargs, tensors):
    if name in waits.INDEXING and args[0].is_cuda:  # its indices may be on the host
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
    if kwargs.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")


def _on_the_host(operator, name, args, kwargs):
    """The call as a function of nothing, which a graph can repeat."""
    args, kwargs = tree_map(on_host, (args, kwargs))
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    if generator := kwargs.pop("generator", None):
        generators.check(generator)
        return lambda: operator(*args, generator=generators.for_one_draw(generator), **kwargs)
    if name in _PRODUCTS and operator._overloadname.startswith("dtype"):
        return _product_in(args[-1], operator.overloadpacket, args[:-1], kwargs)
    if factors := tf32.factors_to_round(name):
        return lambda: operator(
            *(tf32.rounded(arg) if place in factors else arg for place, arg in enumerate(args)),
            **kwargs,
        )
    return lambda: operator(*args, **kwargs)


def _product_in(dtype, product, operands, kwargs):
    """A product with an `out_dtype`, which may widen 16-bit factors' sums to float32."""
    left, right = (factor.dtype for factor in operands[-2:])
    if left != right:
        raise RuntimeError(f"input dtypes must be the same, got: {left} and {right}")
    if dtype != left and (left.itemsize, dtype) != (2, torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return lambda: product(*(operand.to(dtype) for operand in operands), **kwargs)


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

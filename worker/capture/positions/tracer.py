"""Following labels through the operators of a forward."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from eigenstream.worker.capture.positions.labels import Origin, Unlabelled, Untraceable, labels_of
from eigenstream.worker.capture.positions.rules import Operation, picking, rule_for

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PACK = torch.ops.aten._pack_padded_sequence.default
_UNWRITTEN = ("empty", "new_empty")  # a kernel that is no operator may fill these
_PICKING = ("index.", "index_select", "gather", "flip", "roll", "sort")


class Packing(NamedTuple):
    """A batch that went through `pack_padded_sequence`."""

    lengths: list[int]  # the longest first
    steps: int  # that it was padded to


class Tracer(TorchDispatchMode):
    """Knows the origin of each tensor that its thread makes between `start` and `stop`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.packings: list[Packing] = []
        # By each tensor's id: the tensor, its origin, and the tensor that it is a view of.
        self._known: dict[int, tuple[weakref.ref[Tensor], Origin, weakref.ref[Tensor] | None]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else a compiled function that is first called now would never be compiled."""
        return True

    def start(self) -> None:
        """Unlike `with`, this sets no flags that all threads share."""
        _push_mode(self)

    def stop(self) -> None:
        _pop_mode()

    def origin(self, tensor: Tensor) -> Origin:
        entry = self._known.get(id(tensor))
        if entry and entry[0]() is tensor:
            return entry[1]
        fixed = isinstance(tensor, nn.Parameter) or not tensor.ndim
        return Unlabelled.CONSTANT if fixed else Unlabelled.UNSEEN

    def mark(self, tensor: Tensor, origin: Origin, viewed: Tensor | None = None) -> None:
        """The tensor is not kept alive."""
        base = self._base(tensor) if viewed is None else self._base(viewed) or weakref.ref(viewed)
        self._known[id(tensor)] = weakref.ref(tensor), origin, base

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors([*args, *(value for key, value in kwargs.items() if key != "out")])
        if any(tensor.is_nested for tensor in inputs):
            return operator(*args, **kwargs)
        if _is_composite(operator):  # these come whole in inference mode
            self.start()
            try:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                self.stop()
        shape = inputs[0].shape if inputs else ()
        result = operator(*args, **kwargs)
        if operator is _PACK:  # its lengths are always on the host
            self.packings.append(Packing(args[1].tolist(), shape[int(args[2])]))
        outputs = _tensors([result])
        if outputs and not any(tensor.is_nested for tensor in outputs):
            self._follow(Operation(operator, args, kwargs, inputs, shape, outputs, self.origin))
        return result

    def _follow(self, op: Operation) -> None:
        viewed = op.inputs[0] if getattr(op.operator, "is_view", False) else None
        reshapes = torch.Tag.inplace_view in getattr(op.operator, "tags", ())
        for tensor, origin in zip(op.outputs, self._origins(op), strict=True):
            base = None if reshapes else self._base(tensor)
            if base and (whole := base()) is not None and not _alike(origin, self.origin(tensor)):
                self.mark(whole, picking.overwritten(whole, self.origin(whole), tensor, origin))
            self.mark(tensor, origin if tensor.ndim else Unlabelled.CONSTANT, viewed)

    def _origins(self, op: Operation) -> list[Origin]:
        count, name = len(op.outputs), getattr(op.operator, "__name__", "")
        origins = [self.origin(tensor) for tensor in op.inputs]
        if name.startswith(_UNWRITTEN):
            return [Unlabelled.UNSEEN] * count
        if name.startswith(("new_", "lift_fresh")):
            return [Unlabelled.CONSTANT] * count
        if not any(map(labels_of, origins)):
            read = origins[1:] if name.startswith(("copy_", "fill_", "bernoulli_")) else origins
            if name.startswith(_PICKING) and origins[0] is Unlabelled.UNSEEN:
                return [Unlabelled.LOST] * count  # its shape no longer says where its rows belong
            return [max(read, default=Unlabelled.CONSTANT)] * count
        try:
            found = rule(op) if (rule := rule_for(op.operator)) else Unlabelled.UNSEEN
        except (Untraceable, RuntimeError, IndexError):  # the latter for shapes that no rule fits
            found = Unlabelled.LOST
        found = found if isinstance(found, list) else [found] * count
        return found + [Unlabelled.UNSEEN] * (count - len(found))

    def _base(self, tensor: Tensor) -> weakref.ref[Tensor] | None:
        entry = self._known.get(id(tensor))
        return entry[2] if entry and entry[0]() is tensor else None


def untraced() -> AbstractContextManager[Any]:
    """For a hook's own work, which no mode may see. Selective checkpointing would replay it."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def note_replacement(old: Tensor, new: Tensor) -> None:
    """A hook has put one tensor in another's place."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Tracer):
            mode.mark(new, mode.origin(old))


@cache
def _is_composite(operator: Any) -> bool:
    """Whether it only calls other operators, and has no rule of its own."""
    if rule_for(operator) or getattr(operator, "namespace", None) != "aten":
        return False
    own = map(operator.has_kernel_for_dispatch_key, ("CPU", "CUDA"))
    return bool(operator.has_kernel_for_dispatch_key(_COMPOSITE)) and not any(own)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _alike(new: Origin, old: Origin) -> bool:
    if isinstance(new, Unlabelled) or isinstance(old, Unlabelled):
        return isinstance(new, Unlabelled) and isinstance(old, Unlabelled) and new <= old
    return new[0].equals(old[0])

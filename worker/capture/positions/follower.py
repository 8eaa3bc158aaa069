"""`Positions`: follows a model's calls on every thread, to tell each watched tensor's rows."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import unwrap
from threading import Thread, current_thread, local, main_thread
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.checks import one_of
from eigenstream.core.errors import InputError
from eigenstream.core.transfers import to_device
from eigenstream.worker.capture.hooks import Hooks, Method, eagerly, recomputing
from eigenstream.worker.capture.positions.arguments import Arguments
from eigenstream.worker.capture.positions.call import Call
from eigenstream.worker.capture.positions.generation import Generations
from eigenstream.worker.capture.positions.given import OwnMask
from eigenstream.worker.capture.positions.history import History
from eigenstream.worker.capture.positions.labels import Unlabelled
from eigenstream.worker.capture.positions.locations import (
    Location,
    first_input,
    locate,
    locate_nested,
)
from eigenstream.worker.capture.positions.masks import Mask, UnfitMask
from eigenstream.worker.capture.positions.names import mask_names
from eigenstream.worker.capture.positions.routes import Plain, Plan, as_steps
from eigenstream.worker.capture.positions.rows import Shape, nested_rows, rows_in
from eigenstream.worker.capture.positions.scopes import Scope, is_pretrained, scopes_around
from eigenstream.worker.capture.positions.tracer import untraced
from eigenstream.worker.capture.selection import USUAL_MASK, Selection


class _LastCall(local):
    """This thread's latest with masks, by the shapes that they covered."""

    scope: Scope

    def __init__(self) -> None:
        self.masks: dict[tuple[int, ...], Mask] = {}


class _TargetShapes(local):
    """The shapes that the positions of this thread's targets may have, if it has any."""

    shapes: tuple[Shape, ...] = ()


class Positions:
    """`layers` has each watched place's key, with its module's name and the module."""

    def __init__(
        self,
        hooks: Hooks,
        model: nn.Module,
        layers: Mapping[Hashable, tuple[str, nn.Module]],
        selection: Selection,
        *,
        remember: bool,
    ) -> None:
        self._history = History() if remember else None
        self._model, self._layers, self._selection = model, layers, selection
        # By thread, since several may run one model. The main thread's serve any that has none.
        self._calls: dict[Thread, Call] = {}
        self._own: dict[Thread, OwnMask] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._generations, self._last = Generations(), _LastCall()
        self._targets = _TargetShapes()
        watched = {module for _, module in layers.values()}
        self._scopes = scopes_around(model, watched, mask_names(selection.mask))
        for scope in self._scopes:
            hooks.around(scope.module, partial(self._enter, scope))
            self._generations.follow(hooks, scope.module)
        known = {None, USUAL_MASK}.union(*(scope.parameters for scope in self._scopes))
        self._mask_exists = selection.mask in known
        self._forwards = {
            getattr(unwrap(type(s.module).forward), "__code__", 0) for s in self._scopes
        }

    @contextmanager
    def masked(self, mask: Tensor, role: str | None) -> Iterator[None]:
        """Apply this mask too."""
        if not isinstance(mask, Tensor) or not mask.ndim:
            raise InputError("tap.masked takes a tensor of ones for rows and zeros for the rest")
        one_of("the sequence", role or "source", "source", "target")
        thread = current_thread()
        before, self._own[thread] = self._own.get(thread), OwnMask(Mask(mask), role)
        try:
            yield
        finally:
            del self._own[thread]
            self._own |= {} if before is None else {thread: before}

    @contextmanager
    def locating(self, shapes: tuple[Shape, ...]) -> Iterator[None]:
        """Let `locate` serve this thread's calls, whose targets lie along one of these shapes."""
        before, self._targets.shapes = self._targets.shapes, shapes
        try:
            yield
        finally:
            self._targets.shapes = before

    def after_calls(self, hooks: Hooks, finish: Callable[[Call], None]) -> None:
        """Have `finish` run after each outermost call that has succeeded."""

        def ended(scope: Scope, _: Any) -> None:
            if (call := self.call) and len(call.frames) == 1 and call.frames[0].scope is scope:
                with untraced():
                    finish(call)

        for scope in self._scopes:
            hooks.add(scope.module, "output", eagerly(partial(ended, scope)))

    @property
    def call(self) -> Call | None:
        """The one that this thread is in."""
        return self._calls.get(current_thread())

    @property
    def generating(self) -> bool:
        return self._generations.current is not None

    def locate(self, key: Hashable, tensor: Tensor, axis: int) -> Location:
        """Where in the call's input the positions on a tensor's other axes than `axis` are from."""
        call, (name, module) = self._calls[current_thread()], self._layers[key]
        axes = tuple(each for each in range(tensor.ndim) if each != axis % tensor.ndim)
        if tensor.is_nested:
            return locate_nested(call, [len(sample) for sample in tensor.unbind()])
        route = call.route(key, tensor, axes)
        if call.twin and (isinstance(route, Unlabelled) or not call.has_targets):
            route = (call := call.twin).route(key, tensor, axes)
        route = as_steps(route) if isinstance(module, nn.RNNCellBase) else route
        return locate(call, name, route, tuple(tensor.shape[each] for each in axes))

    def counts_now(self) -> bool:
        """Whether this forward is one whose rows count."""
        call = self._calls.get(current_thread())
        learning = call.with_gradients if call else torch.is_grad_enabled()
        return not self._selection.training_only or (learning and self._model.training)

    def rows(self, key: Hashable, tensor: Tensor, axis: int) -> Tensor | None:
        """Flags over a tensor's other axes than `axis`, or None if all its positions are rows.

        A nested tensor's are flat. A table that all samples share gets a row of flags for each.
        """
        if self._history and recomputing():
            return self._history.recall(key, tensor)
        call = self._calls.get(current_thread()) or self._calls.get(main_thread())
        flags = self._rows(call, key, tensor, axis)
        if self._history:
            self._history.note(key, tensor, flags, call.began if call else None)
        return flags

    def head_axis(self, key: Hashable, tensor: Tensor) -> int | None:
        """Of a tensor with four axes and its channels last: the middle one that is not time."""
        call = self._calls.get(current_thread())
        route = call.route(key, tensor, (0, 1, 2)) if call else None
        if not (isinstance(route, tuple) and isinstance(route[0], Plain)):
            return None
        spare = [axis for axis in (1, 2) if not route[0].axes[axis]]
        return max(spare, key=tensor.size, default=None)

    def _rows(self, call: Call | None, key: Hashable, tensor: Tensor, axis: int) -> Tensor | None:
        name = self._layers[key][0]
        try:
            if call is None:
                self._refuse_bypass()
                call = Call(self._selection, self._own_mask() or self._prompt_mask(tensor))
            if tensor.is_nested:
                flags = nested_rows(call, [len(sample) for sample in tensor.unbind()])
                return None if flags is None else to_device(flags, tensor.device)
            axes = tuple(each for each in range(tensor.ndim) if each != axis % tensor.ndim)
            shape = tuple(tensor.shape[each] for each in axes)
            if not (call.sequences or call.own_mask or call.in_pretrained):
                self._refuse_afterwards(self._layers[key][1], shape)
            route = call.route(key, tensor, axes)
            steps = isinstance(self._layers[key][1], nn.RNNCellBase)
            flags = rows_in(call, name, as_steps(route) if steps else route, shape)
        except UnfitMask as error:
            raise InputError(str(error).replace("fit it", f"fit {name!r}", 1)) from None
        except InputError as error:
            raise InputError(f"{name!r}: {error}") from None
        if flags is None:
            return None
        return to_device(flags, tensor.device).expand(torch.broadcast_shapes(flags.shape, shape))

    def _own_mask(self) -> OwnMask | None:
        return self._own.get(current_thread()) or self._own.get(main_thread())

    def _prompt_mask(self, tensor: Tensor) -> OwnMask | None:
        """Some models embed the prompt in `generate` itself, before any forward."""
        mask = generation.mask if (generation := self._generations.current) else None
        fits = self._selection.mask and mask is not None and mask.shape == tensor.shape[:-1]
        return OwnMask(Mask(mask), None) if mask is not None and fits else None

    def _enter(
        self, scope: Scope, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Method, Method | None]:
        if (call := self._calls.get(current_thread())) is None:
            if recomputing() or not self.counts_now():
                return forward, None
            return self._begin(scope, forward, scope.named(args, kwargs))
        if call.in_pretrained and not is_pretrained(scope.module):
            return forward, None  # such a model's layers are told nothing new
        with untraced():
            call.enter(scope, scope.named(args, kwargs))
        return partial(self._traced, call, forward) if call.tracer else forward, call.frames.pop

    def _begin(self, scope: Scope, forward: Method, named: dict[str, Any]) -> tuple[Method, Method]:
        thread = current_thread()
        call = Call(self._selection, self._own_mask(), self._generations.current)
        arguments, kind = call.begin(scope, named)
        self._refuse_bypass()
        self._mask_exists |= self._selection.mask in named
        if not self._mask_exists:
            raise InputError(f"mask={self._selection.mask!r} is none of the model's arguments")
        shapes = tuple(size for each in call.sequences for size in each.grid[1:])
        if masks := {x.given.shape: x.given.mask for x in call.sequences if x.given.mask}:
            outside = any(module not in scope.within for _, module in self._layers.values())
            self._last.scope, self._last.masks = scope, masks if outside else {}
        elif call.sequences:
            self._last.masks = {}
        inner = any(other is not scope and other.module in scope.within for other in self._scopes)
        call.has_targets = bool(call.sequences and self._targets.shapes)
        if inner or (call.sequences and call.needs_routes) or call.obscure:
            call.plan = self._plans.setdefault((kind, call.has_targets), Plan())
        forward = self._planned(call, arguments, shapes, forward)
        follows = any(each.given.inputs for each in call.sequences)
        if not follows and (given := first_input(scope, named, self._targets.shapes)):
            call.twin = twin = Call(Selection(mask=None), None)
            twin.has_targets, arguments = True, Arguments(scope, named, None)
            twin.plan = self._plans.setdefault(twin.begin_with(arguments, given), Plan())
            forward = self._planned(twin, arguments, given.inputs[0][0].shape[1:], forward)

        def end() -> None:
            del self._calls[thread]
            for each in (call.twin, call):
                if each and each.tracer:
                    each.tracer.stop()

        for each in (call, call.twin):
            if each and each.tracer:
                each.tracer.start()
        self._calls[thread] = call
        return forward, end

    def _planned(self, call: Call, arguments: Arguments, shapes: Shape, forward: Method) -> Method:
        """What to run. The call gets a tracer, unless its plan has all the routes."""
        scope = arguments.scope
        layers = ((key, name) for key, (name, each) in self._layers.items() if each in scope.within)
        decoding = any(each.given.generating and each.given.offset for each in call.sequences)
        if (plan := call.plan) is None or plan.covers(shapes, layers, decoding):
            return forward

        def traced(*args: Any, **kwargs: Any) -> Any:
            output = self._traced(call, forward, *args, **kwargs)
            plan.finish(shapes, call.needs_routes)
            return output

        call.trace(arguments)
        uncompiled: Method = torch.compiler.disable(traced)  # compiled code would hide operators
        return uncompiled

    def _traced(self, call: Call, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        with untraced():
            call.leave(output)
        return output

    def _refuse_afterwards(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        """A head that is run on a model's output, after its call, is told nothing of padding."""
        for covered, mask in self._last.masks.items():
            fits = shape[: len(covered)] == covered or shape == (math.prod(covered),)
            outside = fits and len(covered) == 2 and module not in self._last.scope.within
            if outside and not mask.real(covered[1], 0).all():
                raise InputError(
                    "it ran after the model's call, on positions like that padded batch's; "
                    "give their mask with tap.masked(...)"
                )

    def _refuse_bypass(self) -> None:
        """A `forward` that was looked up before the hooks went on runs none of them."""
        frame, names = sys._getframe(), mask_names(self._selection.mask)
        while frame := frame.f_back:  # type: ignore[assignment]
            if frame.f_code in self._forwards:
                given = frame.f_locals
                module = given.get(frame.f_code.co_varnames[0])
                ours = any(scope.module is module for scope in self._scopes)
                if ours and any(given.get(name) is not None for name in names):
                    raise InputError(
                        f"{type(module).__name__}.forward was looked up before attach, so "
                        "its mask cannot be seen; call the model, or look it up again"
                    )

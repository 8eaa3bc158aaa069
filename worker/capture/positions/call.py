"""One call of a model: the sequences that its arguments describe, and where they lie in tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from eigenstream.core.errors import InputError
from eigenstream.worker.capture.positions.arguments import Arguments
from eigenstream.worker.capture.positions.finding import Finder
from eigenstream.worker.capture.positions.generation import Generation
from eigenstream.worker.capture.positions.given import Given, OwnMask
from eigenstream.worker.capture.positions.history import autograd_clock
from eigenstream.worker.capture.positions.labels import Grid, Label, Unlabelled
from eigenstream.worker.capture.positions.routes import Plain, Plan, Route, route_of
from eigenstream.worker.capture.positions.scopes import Scope, is_pretrained
from eigenstream.worker.capture.positions.sequences import Parents, Sequence
from eigenstream.worker.capture.positions.tracer import Packing, Tracer
from eigenstream.worker.capture.selection import USUAL_MASK, Selection


@dataclass
class Frame:
    """A scope that is running, and the sequences that it was given."""

    scope: Scope
    sequences: list[Sequence] = field(default_factory=list)


class Call:
    """Lasts from the outermost scope's start to its end."""

    def __init__(
        self, selection: Selection, own_mask: OwnMask | None, generation: Generation | None = None
    ) -> None:
        self.selection, self.own_mask, self._generation = selection, own_mask, generation
        self.with_gradients = torch.is_grad_enabled()
        self.began = autograd_clock() if self.with_gradients else -1
        self.sequences: list[Sequence] = []
        self.frames: list[Frame] = []
        self.obscure = ""  # why some padding cannot be read, if it cannot
        self.plan: Plan | None = None  # with none, every tensor is free of padding
        self.tracer: Tracer | None = None
        self.counted_whole: dict[tuple[int, ...], str] = {}  # layers with no mask, by their shapes
        self.columns: dict[tuple[str, Grid], int] = {}  # where a layer's one row a sample came from
        self.own_mask_roles: set[str] = set()
        self.placed: set[tuple[str, Grid]] = set()  # each layer, with those it was traced to
        self.has_targets = False  # they have to follow their positions, even if none is left out
        self.twin: Call | None = None  # follows the first input for them, if that is no sequence

    @property
    def may_drop(self) -> bool:
        """Whether some positions may not be rows."""
        chooses = self.selection.skips or self.own_mask is not None
        return chooses or bool(self.obscure) or any(each.masked for each in self.sequences)

    @property
    def needs_routes(self) -> bool:
        return self.may_drop or self.has_targets

    @property
    def in_pretrained(self) -> bool:
        return any(is_pretrained(frame.scope.module) for frame in self.frames)

    def nearest(self) -> list[Sequence]:
        """The innermost model's sequences. A wrapper of models has any of theirs."""
        for frame in reversed(self.frames):
            if is_pretrained(frame.scope.module) or (
                frame.sequences and frame is not self.frames[0]
            ):
                return frame.sequences
        inherited = {parent for each in self.sequences for parent, _ in each.parents}
        return [each for each in self.sequences if each not in inherited]

    def begin(self, scope: Scope, named: dict[str, Any]) -> tuple[Arguments, Hashable]:
        """Enter the outermost scope. Returns its arguments, and what kind of call it is."""
        generation = self._generation
        if generation and generation.translates and generation.mask is not None:
            tokens, audio = named.get("decoder_input_ids"), named.get("input_features")
            mask = generation.mask_for(0 if tokens is None else len(tokens))
            if mask is not None and audio is not None:  # a language is told from the first window
                mask = mask[:, : max(audio.shape[1:])]
            named = named | {USUAL_MASK: mask}
        arguments = Arguments(scope, named, self.selection.mask)
        self.frames.append(Frame(scope))
        for given in Finder(arguments).sequences(self.own_mask, generation):
            self._add(given)
        self.obscure = arguments.obscure
        return arguments, self._kind(arguments)

    def begin_with(self, arguments: Arguments, given: Given) -> Hashable:
        """`begin`, with this as the only sequence. Returns what kind of call it is."""
        self.frames.append(Frame(arguments.scope))
        self._add(given)
        return self._kind(arguments), given.inputs[0][1]

    def _kind(self, arguments: Arguments) -> Hashable:
        # An axis of one entry shows nothing of how it moves, so such calls are a kind of their own.
        forms = tuple((name, _form(value)) for name, value in arguments.named.items())
        steps = tuple(bool(each.given.offset) for each in self.sequences)
        own = self.own_mask and tuple(each.takes_own_mask for each in self.sequences)
        scope, full = arguments.scope, frozenset(arguments.full)
        return scope, scope.module.training, forms, steps, own, self._grids(), full

    def trace(self, arguments: Arguments) -> Tracer:
        """Label the outermost scope's inputs."""
        self.tracer = tracer = Tracer()
        for buffer in self.frames[0].scope.module.buffers():
            tracer.mark(buffer, Unlabelled.CONSTANT)
        for name, value in arguments.named.items():
            origin = Unlabelled.CONSTANT if "position" in name else Unlabelled.FREE
            origin = Unlabelled.UNSEEN if "mask" in name and name not in arguments.full else origin
            for leaf in torch.utils._pytree.tree_leaves(value):
                if isinstance(leaf, Tensor):
                    tracer.mark(leaf, origin)
        self._label(arguments, self.sequences)
        return tracer

    def enter(self, scope: Scope, named: dict[str, Any]) -> None:
        """Enter a scope within the outermost. Its sequences replace those that it knows better."""
        arguments, frame = Arguments(scope, named, self.selection.mask), Frame(scope)
        described = Finder(arguments).sequences(None, self._generation)
        nested = self.in_pretrained
        self.frames.append(frame)
        decodes = len(described) > 1 and described[1].role == "source"  # it attends to a source
        for place, given in enumerate(described):
            route: Route = Unlabelled.UNSEEN
            if given.inputs:
                route = self.route((scope, place), *given.inputs[0])
            if nested and self._is_formality(given, route, (scope, place, "mask")):
                continue
            parents = self._parents(route)
            if (target := self._target(given, route, decodes and not place)) is not None:
                given.role = "target"
                self._add(given, ((target, Plain(target.grid.number, ("b", "t"))),))
            elif self._knows_more(given, route, parents, scope.module):
                self._refuse_late(self._add(given, parents), parents)
        if is_pretrained(scope.module):
            self.obscure = self.obscure or arguments.obscure
            self._label(
                arguments if frame.sequences or arguments.obscure else None, frame.sequences
            )
        else:
            self._label(None, frame.sequences)

    def leave(self, output: Any) -> None:
        """Label what a scope's kernels made unseen, while it is plain whose positions those are."""
        assert self.tracer is not None
        for leaf in torch.utils._pytree.tree_leaves(output):
            dense = isinstance(leaf, Tensor) and not leaf.is_nested
            unseen = dense and self.tracer.origin(leaf) is Unlabelled.UNSEEN
            if unseen and (found := self.by_shape(leaf.shape[:-1])):
                self._mark(leaf, tuple(range(len(found.given.shape))), found)

    def route(self, key: Hashable, tensor: Tensor, axes: tuple[int, ...]) -> Route:
        """Where the positions along a tensor's `axes` come from. `key` names its place."""
        if self.plan is None:
            return Unlabelled.FREE
        if self.tracer is None:
            if key not in self.plan.routes and self.needs_routes:
                self.plan.distrust()
            return self.plan.routes.get(
                key, Unlabelled.UNSEEN if self._generation else Unlabelled.LOST
            )
        route = route_of(self.tracer.origin(tensor), tensor.shape, axes)
        self.plan.note(key, route)
        return route

    def packings(self) -> list[Packing]:
        """Those so far. Only a traced call shows them, so later calls of its kind are traced."""
        call = self.twin or self
        found = call.tracer.packings if call.tracer else []
        if found and call.plan:
            call.plan.distrust()
        return found

    def by_shape(self, positions: Iterable[int]) -> Sequence | None:
        """The one sequence at hand that these positions begin with the shape of."""
        shape = tuple(positions)
        found = [
            each
            for each in self.nearest()
            if shape[: len(each.given.shape)] == each.given.shape and not each.given.doubt
        ]
        time_first = any(each.given.inputs and each.given.inputs[0][1][0] for each in found)
        return found[0] if len(found) == 1 and not time_first else None

    def _is_formality(self, given: Given, route: Route, key: Hashable) -> bool:
        """Whether a model made this mask from nothing, for an input that has no padding."""
        if given.mask is None or given.text or isinstance(route, tuple):
            return False
        values = given.mask.values
        made = self.route(key, values, tuple(range(values.ndim))) is Unlabelled.CONSTANT
        return made and (route <= Unlabelled.FREE or not given.inputs)

    def _parents(self, route: Route) -> Parents:
        layouts = () if isinstance(route, Unlabelled) else route
        return tuple((self.sequences[layout.number], layout) for layout in layouts)

    def _target(self, given: Given, route: Route, decodes: bool) -> Sequence | None:
        """The sequence that a decoder's input stands for, where its labels do not show it.

        Its ids may be the labels, or else the source's ids, shifted into a new tensor. Or one
        tensor may have been given as both the source and the target.
        """
        alike = [
            x for frame in self.frames for x in frame.sequences if x.given.shape == given.shape
        ]
        targets, sources = ([x for x in alike if x.role == role] for role in ("target", "source"))
        if isinstance(route, Unlabelled):
            shifted = route is not Unlabelled.FREE and given.ids is not None
            return next(iter(targets + sources), None) if shifted else None
        as_source = all(parent.role == "source" for parent, _ in self._parents(route))
        return targets[0] if decodes and as_source and targets else None

    def _knows_more(self, given: Given, route: Route, parents: Parents, module: nn.Module) -> bool:
        if is_pretrained(module):
            unknown = route is not Unlabelled.FREE and any(x.masked for x in self.sequences)
            return bool(given.mask or parents) or (given.text and not unknown)
        if given.mask is None or not given.inputs:
            return given.ids is not None and route is Unlabelled.FREE
        if self.has_targets and isinstance(module, nn.TransformerEncoder):
            # Its nested tensors carry no labels, and lie as its own input does.
            whole = (x == Plain(x.number, ("b", "t")) for _, x in parents if isinstance(x, Plain))
            if sum(whole) < len(parents):
                return True
        return not any(parent.masked for parent, _ in parents)

    def _refuse_late(self, new: Sequence, parents: Parents) -> None:
        """A layer that ran before a mask was made has counted its padding."""
        if not new.masked or any(parent.masked for parent, _ in parents):
            return
        shape = new.given.shape
        for counted, name in self.counted_whole.items():
            if counted[: len(shape)] in (shape, shape[::-1]) and not (
                new.real is None or new.real.all()
            ):
                raise InputError(
                    f"{name!r} ran before the model made its mask, and so counted this batch's "
                    "padding; give the mask with tap.masked(...)"
                )

    def _add(self, given: Given, parents: Parents = ()) -> Sequence:
        grid = Grid(len(self.sequences), given.shape[0], math.prod(given.shape[1:]))
        self.sequences.append(new := Sequence(grid, given, self.selection, self.own_mask, parents))
        self.frames[-1].sequences.append(new)
        return new

    def _label(self, arguments: Arguments | None, sequences: list[Sequence]) -> None:
        if self.tracer is None:
            return
        for tensor, reason in arguments.unplaced if arguments else ():
            self.tracer.mark(tensor, reason)
        for sequence in reversed(sequences):  # a tensor that two share is the first one's
            for tensor, axes in sequence.given.inputs:
                self._mark(tensor, axes, sequence)

    def _mark(self, tensor: Tensor, axes: tuple[int, ...], sequence: Sequence) -> None:
        assert self.tracer is not None
        index = sequence.grid.positions.view([tensor.shape[axis] for axis in axes])
        index = index[(..., *[None] * (tensor.ndim - len(axes)))]
        index = index.movedim(tuple(range(len(axes))), axes)
        self.tracer.mark(
            tensor, (Label(sequence.grid, index, of_samples=sequence.given.of_samples),)
        )

    def _grids(self) -> tuple[tuple[bool, bool], ...]:
        return tuple((each.grid.batch == 1, each.grid.length == 1) for each in self.sequences)


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.ndim
    return bool(value) if isinstance(value, int | float) else type(value).__name__

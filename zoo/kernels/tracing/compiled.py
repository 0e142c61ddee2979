"""A model's kernel program for one batch, and the form that its Gram matrix takes."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import NoTwinError
from zoo.internals.functorch import untransformed
from zoo.kernels.gram.tiling import Samples
from zoo.kernels.inspecting import watched
from zoo.kernels.program import ops
from zoo.kernels.program.function_ops import Synthesis
from zoo.kernels.program.point_ops import PointMap, Pooled
from zoo.kernels.program.signal import Signal
from zoo.kernels.program.steps import Side, Step
from zoo.kernels.tracing.lengths import Unlike, merged
from zoo.kernels.tracing.trace import Trace
from zoo.kernels.tracing.trace_check import check_trace
from zoo.kernels.transforms import plain_values

_EXAMPLE_POINTS = 4096  # of a cloud, whose program does not depend on their number


class Compiled:
    """The rules, applied to the shapes of `x`.

    Attributes:
        program: The last step.
        shape: That of one sample's output, as the model returns it.
        positions: The shape of one channel of one sample's output. It is () for a vector, and None
            where each cloud has outputs of its own number.
        has_basis: Whether the output is a sum of fixed functions with independent coefficients, at
            points that the samples share. The program's last step is then that sum.
    """

    def __init__(self, trace: Trace, x: Inputs) -> None:
        self.trace, self.x, self.is_clouds = trace, x, batches.of(x).is_ragged
        example, output = self._applied()
        self._shapes = {k: v.shape[1:] for k, v in example.items() if isinstance(v, Tensor)}
        assert output.shape is not None
        assert output.layout is not None
        self.shape = output.shape[1:]
        if len(output.shape) == 1 or (output.layout.channels == 1 != output.shape[1]):
            output = output.rearranged(lambda t: t[:, None])
        try:
            output = output.along(1)
        except NoTwinError as reason:
            raise NoTwinError(
                "The model has no twin: its output must be [samples, channels, positions...], so "
                f"channels that come last need a transpose ({reason})."
            ) from None
        assert output.shape is not None
        self.program, self.steps = output.step, output.step.in_order()
        if len(output.gaussians) != 1:
            raise NoTwinError(
                "The model has no twin: its outputs differ in kind, or are positions. End it "
                "with a Linear layer, or leave the positions on axes of their own."
            )
        on_points = any(isinstance(step.op, PointMap) for step in self.steps)
        if on_points and not self.is_clouds:
            raise ValueError("A point network's twin takes a PyG Data or Batch that has pos")
        if self.is_clouds and any(step.positions > 1 for step in self.steps):
            raise NoTwinError("The model has no twin: on clouds, tensors are [points, channels].")

        self.positions: tuple[int, ...] | None = output.shape[2:]
        if self.is_clouds and not self._is_by_cloud():
            self.positions = None
        op, side = self.program.op, Side(example, 2, batches.values_of(x).device)
        self._side = side if isinstance(op, Synthesis) and op.is_shared(side) else None
        self.has_basis = self._side is not None

    @cached_property
    def basis(self) -> Tensor | None:
        """Those functions, [points, modes], if it `has_basis`."""
        return None if self._side is None else cast(Synthesis, self.program.op).basis(self._side)[0]

    def known(self, batch: Inputs) -> dict[str, Any]:
        return self.trace.recording.known(self._widened(batch))

    def samples(self, by_mode: bool = False) -> Samples:
        count = batches.count(self.x)
        if self.positions is not None:
            return Samples(self.x, [1 if by_mode else math.prod(self.positions)] * count)
        return Samples(self.x, [self._points(index) for index in range(count)])

    def program_against(self, other: "Compiled") -> Step:
        """One program for both sides, whose samples may differ in their numbers of positions."""
        shapes = [list(batches.values_of(side.x).shape[1:]) for side in (self, other)]
        if shapes[0] == shapes[1]:
            return self.program
        unlike = ValueError(
            f"The samples of x1 have shape {shapes[0]} and those of x2 {shapes[1]}, but this "
            "model's twin needs the same shape on both sides"
        )
        ours, theirs = self._shapes, other._shapes
        name = next((name for name in ours if ours[name] != theirs.get(name, ours[name])), None)
        if name is None:
            raise unlike
        have_points = all(
            isinstance(s.x, Mapping) and s.x.get("points") is not None for s in (self, other)
        )
        try:
            return merged(
                self.program, other.program, name, (ours[name], theirs[name]), have_points
            )
        except Unlike:
            raise unlike from None

    def _last_points(self) -> Step:
        """The step that decides at which points the output is."""
        step = self.program
        while step.inputs and not isinstance(step.op, PointMap):
            step = step.inputs[0]
        return step

    def _is_by_cloud(self) -> bool:
        is_pooled = isinstance(self._last_points().op, Pooled)
        return is_pooled and all(self._points(i) == 1 for i in {0, batches.count(self.x) - 1})

    def _points(self, cloud: int) -> int:
        known = self.known(batches.take(self.x, slice(cloud, cloud + 1)))
        side, op = (
            Side(known, 1, batches.values_of(self.x).device, is_clouds=True),
            self._last_points().op,
        )
        assert isinstance(op, PointMap | ops.Input)
        return op.points(side) if isinstance(op, PointMap) else op.values(side).shape[2]

    def _applied(self) -> tuple[dict[str, Any], Signal]:
        """The known values of two samples, and the rules applied to them."""
        first = batches.take(self.x, slice(1))
        if self.is_clouds:
            first = batches.cut_clouds(first, _EXAMPLE_POINTS, is_compact=False)
        recording, last = self.trace.recording, batches.take(self.x, slice(-1, None))
        # A made-up sample would hold tokens that do not exist, and has the first one's length.
        is_tokens = recording.takes_tokens and isinstance(self.x, Tensor)
        others = [] if is_tokens else [self._unlike(first, sign) for sign in (1, -1)]
        others += [last] if recording.takes_indices and not self.is_clouds else []
        pairs = [batches.join([first, other]) for other in others]
        try:
            example, is_random = watched(lambda: self.known(pairs[0]))
        except NoTwinError:
            raise
        except (RuntimeError, IndexError, TypeError, AttributeError) as error:
            shape = list(batches.values_of(self.x).shape)
            raise ValueError(f"An input of shape {shape} does not fit the model: {error}") from None
        if is_random:
            raise NoTwinError("The model has no twin: it draws random numbers.")
        output = self.trace.output(example)
        has_others = recording.takes_indices and batches.count(self.x) > 1
        kind = repr([has_others, *(tensor.shape[1:] for tensor in batches.tensors_of(first))])
        if kind not in self.trace.checked:
            with untransformed():
                alone = self.known(plain_values(first))
                for pair in map(plain_values, pairs):
                    self._require_apart(alone, self.known(pair), output)
                    check_trace(recording, self._widened(pair))
            self.trace.checked.add(kind)
        return example, output

    def _require_apart(self, alone: dict[str, Any], pair: dict[str, Any], output: Signal) -> None:
        """A sample's known values must not depend on the others, or they would on the tiles."""
        for name, value in alone.items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim:
                start = pair[name][: len(value)]
                if start.shape == value.shape and not start.allclose(value, equal_nan=True):
                    raise NoTwinError(f"No twin for {name!r}: it mixes the samples of a batch.")
        device = batches.values_of(self.x).device
        inputs = [] if self.is_clouds else [step.op for step in output.step.in_order()]
        for op in inputs:
            if isinstance(op, ops.Input) and op.name:
                is_batch = alone[op.name].ndim == pair[op.name].ndim
                if is_batch:
                    one, two = (op.values(Side(k, n, device)) for k, n in ((alone, 1), (pair, 2)))
                    is_batch = two.shape == (2, *one.shape[1:]) and len(one) == 1
                    is_batch = is_batch and torch.allclose(one, two[:1])
                if not is_batch:
                    raise NoTwinError(f"No twin for {op.name!r}: its rows are not the samples.")

    def _is_index(self, x: Tensor) -> bool:
        return not x.is_floating_point() and (self.is_clouds or self.trace.recording.takes_indices)

    def _widened(self, batch: Inputs) -> Inputs:
        """In float64 no matmul is done in TF32. The copy shields the inputs from in-place calls."""
        return batches.map_tensors(
            lambda x: x.to(x.dtype if self._is_index(x) else torch.float64, copy=True), batch
        )

    def _unlike(self, sample: Inputs, sign: int) -> Inputs:
        """Another sample, which shows a dependence on the batch even where all are equal."""

        def changed(x: Tensor) -> Tensor:
            return x if self._is_index(x) else x.double() + sign * (x.double().abs() + 1)

        return batches.of(sample).map_values(changed)

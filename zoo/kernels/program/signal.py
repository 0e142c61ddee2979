"""What rules take and return: a layer's output at infinite width, as a step of a kernel program."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from zoo.errors import NoTwinError
from zoo.kernels.program import duals, maps, ops
from zoo.kernels.program.duals import Dual
from zoo.kernels.program.non_gaussian import NonGaussianActivation
from zoo.kernels.program.quadrature import ByQuadrature
from zoo.kernels.program.steps import Op, Side, Step
from zoo.kernels.program.terms import NonGaussianAffine

Function = Callable[[Tensor], Tensor]
Mixture = tuple[tuple[float, Step], ...]

_PROBED_CHANNELS = 16
_SMALL_BIAS = 0.01  # a variance below which a uniform bias changes a sine's dual by under 1e-4
_MIXES_SAMPLES = "it mixes the samples of a batch, which must lie along axis 0"


@dataclass(frozen=True)
class Layout:
    """Which sample, channel and position each entry of a tensor is.

    A reshape, a permutation or a slice needs no rule of its own: it is applied to `ids`.
    """

    ids: Tensor
    """(sample * channels + channel) * positions + position, shaped as the tensor is."""
    samples: int
    """It is 1 where all samples share the tensor, which then needs no axis for them."""
    channels: int
    positions: int
    is_plain: bool = False
    """It is known to be [samples, channels, *positions] in order, without a look at `ids`."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Layout":
        """For a tensor shaped [samples, channels, *positions]."""
        ids = torch.arange(math.prod(shape)).view(shape)
        return cls(ids, shape[0], shape[1], math.prod(shape[2:]), is_plain=True)

    def channels_in(self, ids: Tensor) -> list[int]:
        """The different channels that these entries come from."""
        return (ids.flatten() // self.positions % self.channels).bincount().nonzero()[:, 0].tolist()

    def fibres(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The channels and the positions of one sample of `ids`, which must have samples first."""
        size = self.channels * self.positions
        first = torch.arange(self.samples).view(-1, *[1] * (ids.ndim - 1)) * size
        if len(ids) != self.samples or not (ids - first == ids[:1]).all() or ids[0].max() >= size:
            raise NoTwinError(_MIXES_SAMPLES)
        return ids[0] // self.positions, ids[0] % self.positions

    def gathering(self, axis: int) -> tuple[tuple[int, ...], maps.Gather | None]:
        """The shape with `axis` as axis 1, and what that does to the positions, if anything."""
        if self.ids.ndim < 2:
            raise NoTwinError(_MIXES_SAMPLES)
        ids = self.ids.movedim(axis, 1)
        channels, positions = (part.reshape(ids.shape[1], -1) for part in self.fibres(ids))
        if (channels != channels[:, :1]).any():
            raise NoTwinError("it acts along an axis of positions, which does not widen")
        if torch.equal(positions, torch.arange(self.positions).expand(len(positions), -1)):
            return ids.shape, None
        if positions.shape[1] == 1:  # much faster than unique rows
            values, counts = positions.unique(return_counts=True)
            groups = values[:, None]
        else:
            groups, counts = positions.unique(dim=0, return_counts=True)
        return ids.shape, maps.Gather(groups, counts.double() / counts.sum())


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a source's channels, by their numbers in one layout."""

    whole: object
    layout: Layout
    channels: frozenset[int]

    def is_apart_from(self, other: "Part") -> bool:
        is_comparable = self.whole is other.whole and self.layout is other.layout
        return is_comparable and not self.channels & other.channels


def _overlap(first: object, second: object) -> bool:
    """Whether two sources may have a channel in common."""
    chains: list[list[Any]] = [[first], [second]]
    for chain in chains:
        while isinstance(chain[-1], Part):
            chain.append(chain[-1].whole)
    (*ours, whole), (*theirs, other) = chains
    return len({whole, other}) == 1 and not any(a.is_apart_from(b) for a in ours for b in theirs)


@dataclass(frozen=True)
class Signal:
    """A tensor that depends on weights. Its channels are the axis that widens."""

    step: Step
    layout: Layout | None
    """None while a model is checked without an input."""
    sources: frozenset[object] = frozenset()
    """The weights whose output channel i this signal's channel i is a function of."""
    centred: bool = False
    """The mean over channels is zero."""
    alike: bool = False
    """All channels have the same distribution."""
    gaussians: Mixture = ()
    """If every channel is a centred Gaussian process: each kind's share, and its covariance."""
    normalised: bool = False
    """That is so only because there are many channels."""
    has_terms: bool = False
    """It is so but for the terms of uniform weights on the data, which may be few."""
    gain: ops.Gain | Literal["further back"] | None = None
    """A trained gain that is correlated with the channels' values, and so with an activation."""
    gain_size: float = 1.0
    pointwise: tuple["Signal", Function] | None = None
    """This signal is a function of another, entry by entry."""
    offset: tuple["Signal", float] | None = None
    """This signal is a centred one plus a constant, as after a constant bias."""
    width: int | None = None
    """The channels of the last weights, or those of them that a slice has kept."""
    uniform_bias: float = 0.0
    """The variance of a uniform bias that `gaussians` count as Gaussian."""
    is_final: bool = False
    """Its channels are no independent draws at any width, so it can only be the output."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if self.layout is None else tuple(self.layout.ids.shape)

    def along(self, axis: int) -> "Signal":
        """The same, with `axis` taken for the channels and moved to axis 1."""
        if self.layout is None or (axis == 1 and self.layout.is_plain):
            return self
        shape, gather = self.layout.gathering(axis)
        if gather is None:
            return replace(self, layout=Layout.of(shape))
        if len(gather.groups) == 1:
            return self.then(gather, shape)
        # Channels that were different positions are neither alike nor independent.
        return self.then(gather, shape, alike=False, gaussians=())

    def channel_axis(self) -> int:
        """The axis along which the channels change. A single channel has one of length 1."""
        assert self.layout is not None
        layout, shape = self.layout, self.layout.ids.shape
        if layout.is_plain:
            return 1
        channels = layout.ids[:1] // layout.positions % layout.channels
        axes = [axis for axis in range(1, len(shape)) if channels.diff(dim=axis).any()]
        axes = axes or [axis for axis in range(1, len(shape)) if shape[axis] == 1][-1:]
        if len(axes) != 1:
            raise NoTwinError("its input must have the channels on one axis, after the samples")
        return axes[0]

    def with_channels(self, channels: list[int]) -> "Signal":
        """The signal of which only these channels are kept, as its layout numbers them."""
        assert self.layout is not None
        parts = (Part(source, self.layout, frozenset(channels)) for source in self.sources)
        return replace(self, sources=frozenset(parts), width=len(channels))

    def depends_on(self, other: "Signal") -> bool:
        """Whether a channel of each may come from the same weights."""
        return any(_overlap(ours, theirs) for ours in self.sources for theirs in other.sources)

    def has_channels_on(self, axis: int) -> bool:
        try:
            self.along(axis)
        except NoTwinError:
            return False
        return True

    def rearranged(self, function: Function) -> "Signal":
        """After a reshape, a permutation or a choice of entries."""
        if self.layout is None:
            return self
        layout = replace(self.layout, ids=function(self.layout.ids), is_plain=False)
        return replace(self, layout=layout)

    def mapped(self, function: Function) -> "Signal":
        """After a linear function of [samples, channels, *positions] that treats channels alike."""
        if (shape := (x := self.along(1)).shape) is None:
            return x.then(ops.Affine(1))
        probe = x.probe()
        if (expected := function(probe.clone())).shape[:2] == probe.shape[:2]:
            impulses = torch.eye(math.prod(shape[2:]), dtype=torch.float64).view(-1, 1, *shape[2:])
            responses = function(impulses).flatten(1)
            if torch.allclose(
                expected.flatten(), (probe.view(-1, len(impulses)) @ responses).flatten()
            ):
                return x.then(maps.Matrix(responses.T), (*shape[:2], *expected.shape[2:]))
        raise NoTwinError("it is not a linear map of the positions alone")

    def through(
        self, op: maps.PositionMap, groups: int = 1, positions: Sequence[int] | None = None
    ) -> "Signal":
        """After a position map, with the channels on axis 1.

        Args:
            op: The map.
            groups: How many it gives. Several are joined as channels, and weights must follow.
            positions: The shape of its new positions, if they change.
        """
        x = self.along(1)
        shape = x.shape and (
            x.shape[0],
            groups * x.shape[1],
            *(x.shape[2:] if positions is None else positions),
        )
        return x.then(op, shape) if groups == 1 else x.then(op, shape, alike=False, gaussians=())

    def probe(self) -> Tensor:
        """Fixed random numbers in this shape, with a few of the channels."""
        assert self.shape is not None
        shape = 2, min(self.shape[1], _PROBED_CHANNELS), *self.shape[2:]
        return torch.randn(shape, dtype=torch.float64, generator=torch.Generator())

    def shifted(self, constant: float) -> "Signal":
        """After a constant is added to every entry."""
        if not constant:
            return self
        if not self.centred:
            raise NoTwinError("it adds a constant to channels whose mean is not zero")
        root, inner = self.root
        return replace(
            self,
            step=Step(ops.Affine(1, constant**2), (self.step,), self.step.positions),
            centred=False,
            gaussians=(),
            pointwise=(root, lambda u: inner(u) + constant),
            offset=(self, constant),
        )

    def unshifted(self) -> tuple["Signal", float]:
        """The signal without its constant, and that constant."""
        if self.offset is None:
            return self, 0.0
        return self.in_place_of(self.offset[0]), self.offset[1]

    def in_place_of(self, earlier: "Signal") -> "Signal":
        """An earlier signal, after the slices and reshapes that this one has been through."""
        kept: dict[str, Any] = {"width": self.width, "sources": self.sources, "alike": self.alike}
        return replace(earlier, layout=self.layout, is_final=self.is_final, **kept)

    def scaled(self, factor: float) -> "Signal":
        if self.offset:
            base, constant = self.unshifted()
            return base.scaled(factor).shifted(factor * constant)
        root, inner = self.root
        scaled = self.then(ops.Scale(factor**2), uniform_bias=factor**2 * self.uniform_bias)
        return replace(scaled, pointwise=(root, lambda u: factor * inner(u)))

    def activated(self, function: Function, dual: Dual | None = None) -> "Signal":
        """After a pointwise function. Without its dual in closed form, quadrature gives one."""
        base, constant = self.unshifted()
        if constant:
            return base.activated(*with_offset(function, dual, constant))
        root, inner = self.root

        def composed(u: Tensor) -> Tensor:
            return function(inner(u).clone())

        if dual is duals.sine and self.uniform_bias > _SMALL_BIAS and not self.has_terms:
            dual = duals.SineAfterUniform(self.uniform_bias)
        if self.gaussians:
            return self._activated(function, dual, (root, composed))
        return self.in_place_of(root._activated(composed, None, (root, composed)))

    @property
    def root(self) -> tuple["Signal", Function]:
        """The furthest signal of which this one is a pointwise function, and that function."""
        return self.pointwise or (self, lambda u: u)

    def mixed(self, affine: Op, source: object, channels: int) -> "Signal":
        """After independent weights across axis 1."""
        shape = self.shape and (self.shape[0], channels, *self.shape[2:])
        step = Step(affine, (self.step,), self.step.positions)
        mixed = Signal.of_weights(step, source, channels, shape)
        return replace(mixed, has_terms=isinstance(affine, NonGaussianAffine))

    def then(self, op: Op, shape: tuple[int, ...] | None = None, **facts: Any) -> "Signal":
        """After an op that is linear, unless `facts` say otherwise.

        `shape` is [samples, channels, *positions], if that changes.
        """
        if self.offset and op.keeps_constants:
            base, constant = self.unshifted()
            return base.then(op, shape, **facts).shifted(constant)
        layout = facts.pop("layout", self.layout if shape is None else Layout.of(shape))

        def after(source: Step) -> Step:
            return Step(op, (source,), layout.positions if layout else 1)

        step = after(self.step)
        gaussians = tuple((s, step if k is self.step else after(k)) for s, k in self.gaussians)
        linear: dict[str, Any] = {
            "gaussians": gaussians,
            "gain": self.gain and "further back",
            "pointwise": None,
            "offset": None,
            "uniform_bias": 0.0,
        }
        return replace(self, step=step, layout=layout, **(linear | facts))

    @classmethod
    def of_weights(
        cls, step: Step, source: object, channels: int, shape: tuple[int, ...] | None
    ) -> "Signal":
        facts: dict[str, Any] = {"centred": True, "alike": True, "gaussians": ((1.0, step),)}
        return cls(
            step, Layout.of(shape) if shape else None, frozenset([source]), width=channels, **facts
        )

    def _activated(
        self, function: Function, dual: Dual | None, pointwise: tuple["Signal", Function]
    ) -> "Signal":
        if not self.gaussians:
            raise NoTwinError(
                "its input is not Gaussian: a layer with weights must come before it, with no "
                "other activation, no dropout in training mode, and no padding of a constant bias, "
                "between the two"
            )
        if self.gain == "further back":
            raise NoTwinError("a trained gain reaches it, but not directly: turn the gain off")
        gaussian = ops.Activation(dual or ByQuadrature(function), self.gain, self.gain_size)

        def activation(k: Step) -> Step:  # each holds the expansions of its own input
            op = NonGaussianActivation(gaussian, function) if self.has_terms else gaussian
            return Step(op, (k,), k.positions)

        step = mixture([(share, activation(k)) for share, k in self.gaussians])
        probe = torch.logspace(-6, 6, 121, dtype=torch.float64)
        is_odd = torch.allclose(function(-probe), -function(probe.clone()), atol=0)
        gain: Literal["further back"] | None = "further back" if self.gain else None
        return replace(
            self,
            step=step,
            centred=is_odd,
            gaussians=(),
            gain=gain,
            pointwise=pointwise,
            uniform_bias=0.0,
        )


def with_offset(function: Function, dual: Dual | None, constant: float) -> tuple[Function, Dual]:
    """The activation g(u + constant), and its dual."""

    def moved(u: Tensor) -> Tensor:
        return function(u + constant)

    return moved, duals.shifted(dual, constant) or ByQuadrature(moved)


def mixture(parts: Sequence[tuple[float, Step]]) -> Step:
    """The mean over channels, when shares of them have different covariances."""
    shares, steps = zip(*parts, strict=True)
    return steps[0] if len(steps) == 1 else Step(ops.Sum(shares), steps, steps[0].positions)


@dataclass(frozen=True)
class Known:
    """A value that no weight has touched: the input, or something computed from it."""

    name: str
    example: Any
    """Its value for a small batch, or None while a model is checked without an input."""
    is_constant: bool = False
    """It does not depend on the input's values either. One without a name is only its example."""

    @property
    def is_fixed(self) -> bool:
        """Whether it is a constant tensor, such as a buffer."""
        return self.is_constant and isinstance(self.example, Tensor)

    @property
    def is_shared(self) -> bool:
        """Whether it is a constant whose rows are not copies, one for each sample."""
        if not (self.is_fixed and self.example.ndim):
            return False
        return len(self.example) == 1 or not (self.example == self.example[:1]).all()

    def along(self, axis: int, batch_axis: int = 0, part: tuple[int, int] = (0, 1)) -> Signal:
        """With `axis` taken for the channels: all of them, or one of several equal parts."""
        if self.example is None:
            return Signal(Step(ops.Input(self.name, axis, ()), (), 1), None)
        if self.example.ndim < 2 or axis % self.example.ndim == batch_axis:
            given = list(self.example.shape)
            raise ValueError(f"it takes a batch of samples, not a tensor {given}")
        if not self.name:
            raise NoTwinError("its input is a constant that a hidden layer's size has shaped")
        samples, channels, *positions = self.example.movedim((batch_axis, axis), (0, 1)).shape
        layout = Layout.of(shape := (samples, channels // part[1], *positions))
        op = ops.Input(self.name, axis, shape[1:], batch_axis=batch_axis, part=part)
        return Signal(Step(op, (), layout.positions), layout)


def require_channels(x: Signal, channels: int) -> None:
    if x.shape and x.shape[1] != channels:
        raise ValueError(f"it takes {channels} features or channels, and is given {x.shape[1]}")


Argument = Known | Tensor | Sequence["Argument"] | None
"""What a rule is given for an argument that no weight may touch, such as points or edges."""


def flat(arguments: Any) -> list[object]:
    """The values within nested tuples, lists, dicts and slices."""
    values: list[object] = []
    map_aggregate(arguments, values.append)
    return values


def resolved(arguments: Any, side: Side | None = None) -> Any:
    """The arguments with each `Known` as its value for a side, or else for the example."""

    def value(argument: Any) -> Any:
        if isinstance(argument, Signal):
            raise NoTwinError("an argument that must be fixed depends on trained weights")
        if not isinstance(argument, Known):
            return argument
        return argument.example if side is None or not argument.name else side.known[argument.name]

    return map_aggregate(arguments, value)

"""A product with numbers that no weight has touched, such as a mask or one over a length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import Reweighting
from zoo.kernels.program.signal import Known, Signal
from zoo.kernels.program.steps import Side, Step


@formula("masked")
@dataclass(frozen=True)
class Masked(Reweighting):
    """The factors are the known value `name` to a power."""

    name: str
    power: int
    shape: tuple[int, ...]
    """Of one sample of the tensor that it multiplies, with one channel."""
    fixed_shape = True

    def factors(self, side: Side, step: Step) -> Tensor:
        if side.is_clouds:
            raise NoTwinError(
                "The model has no twin: it multiplies points by numbers of their own."
            )
        factors = side.known[self.name].to(side.device, torch.float64) ** self.power
        return factors.expand(side.samples, *self.shape).flatten(1)


def masked(x: Signal, factor: Known, power: int) -> Signal:
    """The factor has a row for each sample, or is a constant. All channels share it."""
    shape, given = x.shape or (), factor.example
    if len(shape) > 1 and isinstance(given, Tensor) and _fits(given, shape):
        sizes = (1,) * (len(shape) - given.ndim) + given.shape
        axes = [axis for axis in (1, -1) if sizes[axis] == 1 and x.has_channels_on(axis)]
        if axes and sizes[0] == (1 if factor.is_constant else shape[0]):
            axis, one = axes[0], list(shape)
            one[axis] = 1
            product = x.along(axis).then(Masked(factor.name, power, tuple(one[1:])))
            return product.rearranged(lambda ids: ids.movedim(1, axis))
    raise NoTwinError(
        "a factor must be a constant number, or a mask: a tensor that no weight has touched, with "
        "a row for each sample, that all channels share"
    )


def _fits(factor: Tensor, shape: tuple[int, ...]) -> bool:
    return torch.broadcast_shapes(shape, factor.shape) == shape

"""A convolution's geometry as its forward pass reads it: people change it after building."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from zoo.internals.modules import Convolution, mode_padding


class Filter(NamedTuple):
    """Each has an entry for each axis."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]

    @classmethod
    def of(cls, layer: Convolution) -> "Filter":
        size = tuple(layer.weight.shape[2:])

        def by_axis(value: int | Sequence[int]) -> tuple[int, ...]:
            values = (value,) if isinstance(value, int) else tuple(value)
            return values * (len(size) // len(values))

        dilation = by_axis(layer.dilation)
        if layer.padding_mode != "zeros":
            sides = mode_padding(layer)
            padding = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
        elif layer.padding == "same":
            reach = (gap * (n - 1) for gap, n in zip(dilation, size, strict=True))
            padding = [(both // 2, both - both // 2) for both in reach]
        else:
            sizes = by_axis(0 if isinstance(layer.padding, str) else layer.padding)  # "valid"
            padding = [(n, n) for n in sizes]
        return cls(
            size, by_axis(layer.stride), dilation, tuple(padding), by_axis(layer.output_padding)
        )

    @property
    def sides(self) -> list[int]:
        """The padding as `F.pad` takes it."""
        return [side for sides in reversed(self.padding) for side in sides]


def windows(
    x: Tensor, size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """Return a view in which the axes after the first count windows, whose entries come last."""
    for axis, (length, step, gap) in enumerate(zip(size, stride, dilation, strict=True), 1):
        x = x.unfold(axis, gap * (length - 1) + 1, step)[..., ::gap]
    return x

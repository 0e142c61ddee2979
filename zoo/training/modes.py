"""The number of modes of a function machine whose recipe leaves it open."""

from typing import Any

from torch import nn

from zoo.data.base import DataModule
from zoo.data.functions.module import FunctionData
from zoo.layers.functions.bases import modes_held


def with_fitting_modes(
    model: type[nn.Module], arguments: dict[str, Any], data: DataModule
) -> dict[str, Any]:
    """The arguments with the class's `default_modes`, or as many as the training points hold.

    Training cannot see what a finer mode does between the points, so it would spoil the answers at
    any other resolution.
    """
    most = getattr(model, "default_modes", None)
    if most is None or arguments.get("modes") is not None:
        return arguments
    if not isinstance(data, FunctionData) or data.resolutions is None:
        return arguments | {"modes": most}
    basis = arguments.get("basis", "cosine")
    bases = basis, arguments.get("out_basis") or basis
    modes, out_modes = (
        _simplest([min(most, modes_held(name, count)) for count in counts])
        for name, counts in zip(bases, data.resolutions, strict=True)
    )
    if arguments.get("out_modes") is None and out_modes != modes:
        arguments = arguments | {"out_modes": out_modes}
    return arguments | {"modes": modes}


def _simplest(counts: list[int]) -> int | tuple[int, ...]:
    return counts[0] if len(set(counts)) == 1 else tuple(counts)

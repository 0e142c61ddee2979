"""Checks what a kernel is given."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs

_FEWEST_POINTS = 8  # along an axis that is halved


def as_tensor(x: object, name: str) -> Tensor:
    if isinstance(x, Tensor):
        return x
    try:
        if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
            x = np.ma.filled(x.astype(float), np.nan)  # what lies under a mask is no value
        # A copy, since torch takes no reversed view. A frame of mixed types holds objects.
        array = np.array(x, order="C")
        is_number = array.dtype.kind in "biufc" and array.dtype.char != np.dtype(np.longdouble).char
        dtype = array.dtype.newbyteorder("=") if is_number else float
        return torch.from_numpy(array.astype(dtype, copy=False))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers: encode text, for example one-hot") from None


def as_targets(y: object, count: int, device: torch.device) -> Tensor:
    """[count] or [count, outputs], in float64."""
    y = as_tensor(y, "y").to(device, torch.float64)
    if y.ndim not in (1, 2) or len(y) != count:
        raise ValueError(
            f"y must have the shape [{count}] or [{count}, outputs], not {list(y.shape)}"
        )
    as_input(y.reshape(count, -1), "y")
    return y


def as_input(x: Any, name: str) -> Any:
    """A batch that a kernel can take."""
    if isinstance(x, np.ndarray | list) or hasattr(x, "to_numpy"):
        x = as_tensor(x, name)
    values = batches.values_of(x)
    if not isinstance(values, Tensor) or values.is_complex():
        raise TypeError(f"{name} must be a real tensor or array, not {type(x).__name__}")
    if values.ndim < 2 or not values.numel():
        raise ValueError(
            f"{name} must be a batch, [samples, features...], but has shape {list(values.shape)}"
        )
    unit = "point" if batches.of(x).is_ragged else "sample"
    for tensor in filter(torch.numel, batches.tensors_of(x)):
        # The extremes show a NaN too, without a mask as large as the input.
        if (
            tensor.is_floating_point()
            and not torch.stack(tensor.detach().aminmax()).isfinite().all()
        ):
            row = int((~tensor.isfinite()).nonzero()[0, 0])
            raise ValueError(f"{name} has NaN or infinity, first in {unit} {row}. Drop or fill it.")
    return x


def as_inputs(x1: object, x2: object) -> tuple[Any, Any]:
    """Both sides. The second is None where it is the first."""
    if x2 is None or x2 is x1:
        return as_input(x1, "x1"), None
    _require_same_columns(x1, x2)
    x1, x2 = as_input(x1, "x1"), as_input(x2, "x2")
    first, second = batches.values_of(x1).device, batches.values_of(x2).device
    if first != second:
        raise ValueError(f"x1 is on {first} and x2 on {second}: move one")
    if batches.of(x1).kind != batches.of(x2).kind:
        raise ValueError(
            "x1 and x2 must be of one kind: tensors, dicts with the same keys, or clouds"
        )
    return x1, x2


def _require_same_columns(x1: object, x2: object) -> None:
    if hasattr(x1, "columns") and hasattr(x2, "columns") and list(x1.columns) != list(x2.columns):
        raise ValueError(
            f"x1 has the columns {list(x1.columns)} and x2 has {list(x2.columns)}. They need the "
            "same names in the same order, as in x1[x2.columns]."
        )


def dtype_of(x: Inputs) -> torch.dtype:
    values = batches.values_of(x)
    return values.dtype if values.is_floating_point() else torch.get_default_dtype()


def coarser_functions(x: Inputs) -> Iterator[Inputs]:
    """Yield sampled functions at every second point each time. Other inputs have none."""
    if not isinstance(x, Mapping) or "values" not in x or x.get("points") is None:
        return
    axes = 1 if isinstance(x["points"], Tensor) else len(x["points"])

    def halved(name: str, value: Any) -> Any:
        factor = 2 if name == "weights" else 1
        if value is None or name not in ("values", "points", "queries", "weights"):
            return value
        if not isinstance(value, Tensor):
            return tuple(factor * axis[::2] for axis in value)
        if name in ("points", "queries"):
            return value[..., ::2, :]
        whole, every_second = [slice(None)] * (value.ndim - axes), [slice(None, None, 2)] * axes
        return factor**axes * value[tuple(whole + every_second)]

    while max(x["values"].shape[-axes:]) >= _FEWEST_POINTS:
        yield (x := {name: halved(name, value) for name, value in x.items()})

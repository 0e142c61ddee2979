"""From a user's tensors, arrays and Datasets to pairs of finite tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from zoo.errors import DataError


@dataclass(frozen=True)
class Pair:
    """Finite `x` and `y` of the same length, each with at least two axes and in its own type."""

    x: Tensor
    y: Tensor
    double: bool
    """Whether `x` was given as float64 tensors, which ask for that precision. Arrays do not."""


def read_pair(name: str, data: object) -> Pair:
    if type(data) is TensorDataset:
        data = data.tensors
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = _stack(name, data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(
            f"{name} must be an (x, y) pair, or a Dataset of such pairs that has a length, "
            f"not this {type(data).__name__}"
        )
    x, y = as_tensor(f"{name}'s x", data[0]), as_tensor(f"{name}'s y", data[1])
    for axis, values in {"x": x, "y": y}.items():
        require_finite(f"{name}'s {axis}", values)
    if len(x) != len(y):
        raise DataError(
            f"{name} has {len(x)} inputs and {len(y)} targets. "
            "Put the samples along the first axis of both x and y."
        )
    double = isinstance(data[0], Tensor) and x.dtype == torch.float64
    return Pair(x[:, None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y, double)


def require_finite(name: str, values: Tensor) -> None:
    if values.ndim == 0 or values.numel() == 0:
        raise DataError(f"{name} has no samples: its shape is {list(values.shape)}")
    if not (finite := values.isfinite().reshape(len(values), -1).all(dim=1)).all():
        raise DataError(
            f"{name} holds NaN, infinity or a masked value, first in sample "
            f"{int(finite.byte().argmin())}. Remove such samples or fill in their values."
        )


def as_tensor(name: str, values: object) -> Tensor:
    """Real numbers on the CPU, with NaN for what a masked array hides."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        elif not isinstance(values, Tensor):
            array = np.asarray(unmasked(values))
            # A copy, as torch takes no array that is read-only, reversed or big-endian.
            values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} must be numbers, in one shape for every sample. "
            "Encode text as numbers, and pad or crop samples of other shapes."
        ) from error
    if values.is_complex():
        raise DataError(f"{name} is complex. Make it real with torch.view_as_real.")
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot compute in these
        values = values.long() if values.double().lt(2**63).all() else values.double()
    elif values.dtype == torch.bfloat16:  # nor NumPy in this
        values = values.float()
    return values.detach().cpu()


def unmasked(values: object) -> Any:
    """With NaN for what is masked, in an array, or in a list or dict of arrays."""
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        return list(map(unmasked, values))
    if isinstance(values, dict):
        return {key: unmasked(value) for key, value in values.items()}
    if np.ma.isMaskedArray(values) and values.mask.any():
        return np.where(values.mask, np.nan, values.data)[()]
    return values


def class_names_of(dataset: object) -> list[str] | None:
    """The names that a Dataset's labels stand for, as torchvision's have them."""
    if isinstance(dataset, Subset):
        return class_names_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        named = [names for names in map(class_names_of, dataset.datasets) if names]
        for others in named[1:]:
            if _shifts(named[0], others):
                raise DataError(
                    f"A ConcatDataset joins the classes {named[0]} and {others}, so a class has "
                    "two labels. Give each of its parts every class."
                )
        longest = max(named, key=len, default=[])
        agree = all(names == longest[: len(names)] for names in named)
        return longest if agree and len(named) == len(dataset.datasets) else None
    names = getattr(dataset, "classes", None)
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), dict):
        is_complete = set(numbers.values()) == set(range(len(numbers)))
        names = sorted(numbers, key=numbers.__getitem__) if is_complete else None
    if not isinstance(names, list | tuple):
        return None
    transform = getattr(dataset, "target_transform", None) or int
    try:
        keeps_labels = all(int(transform(label)) == label for label in range(len(names)))
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError):
        keeps_labels = False
    return list(map(str, names)) if keeps_labels else None


def match_classes(
    labels: dict[str, Tensor], given: Mapping[str, object]
) -> tuple[Tensor, list[str]]:
    """All labels as the training set numbers them, and the classes' names if it has any.

    A Dataset such as an ImageFolder numbers the classes that it happens to have.
    """
    named = {split: class_names_of(given[split]) for split in labels}
    if any(len(set(own)) < len(own) for own in filter(None, named.values())):
        named = dict.fromkeys(named)  # names that recur identify no class
    names, numbered = list(named["train"] or ()), []
    for split, y in labels.items():
        if names and (own := named[split]) and y.max() < len(own):
            new = [name for name in own if name not in names]
            if new and (lacking := [name for name in named["train"] or () if name not in own]):
                raise DataError(
                    f"{split} has the class {new[0]!r}, which train lacks, and lacks its "
                    f"{lacking[0]!r}. Give a class the same name in both."
                )
            names += new
            if own != names[: len(own)]:
                y = torch.tensor([names.index(name) for name in own])[y]
        numbered.append(y[:, 0])
    joined = torch.cat(numbered)
    return joined, names if joined.max() < len(names) else []


def _shifts(names: list[str], others: list[str]) -> bool:
    """Whether a class that both have has another label in each."""
    labels = {name: label for label, name in enumerate(names)}
    return any(labels.get(name, label) != label for label, name in enumerate(others))


def _stack(name: str, dataset: Dataset) -> tuple[Any, Any]:
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise DataError(f"{name} is a Dataset with no samples or no length")
    samples = [dataset[index] for index in range(len(dataset))]
    if not all(isinstance(sample, tuple | list) and len(sample) == 2 for sample in samples):
        raise DataError(f"Each sample of the Dataset {name} must be an (x, y) pair")
    x, y = zip(*samples, strict=True)
    if type(x[0]).__module__.startswith("PIL."):
        raise DataError(f"The Dataset {name} gives PIL images. Give it the transform ToTensor().")
    return as_tensor(f"{name}'s x", x) if isinstance(x[0], Tensor) else x, y

"""A user's own tensors, arrays or Datasets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from datamodules.base import DataError
from datamodules.in_memory import (
    InMemory,
    Source,
    Task,
    check_task,
    check_test_fraction,
    through,
    viewing,
)
from datamodules.preparation import Preparation
from datamodules.splitting import find_copies

Data = tuple[Any, Any] | Dataset
MAX_INFERRED_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class TensorPreparation(Preparation):
    kind = "tensors"

    view: str
    shape: list[int]
    """Of one sample."""
    double: bool
    """Whether the model was trained in float64."""

    def samples(self, values: Any) -> Tensor:
        """One sample or many, as [samples, *shape]."""
        x = _as_tensor("the input", values).to(torch.float64 if self.double else torch.float32)
        if list(x.shape) == self.shape:
            x = x[None]
        elif self.shape == [1] and x.ndim < 2:
            x = x.reshape(-1, 1)
        if list(x.shape[1:]) != self.shape:
            raise DataError(
                f"the input has the shape {list(x.shape)}, and the model takes one sample of the "
                f"shape {self.shape}, or many along a first axis."
            )
        _require_finite("the input", x)
        return x

    def batch(self, x: Tensor) -> tuple[Tensor]:
        return (through(viewing(self.view), x),)


class Tensors(InMemory):
    """Data that is already in memory. Inputs are served as they are: not standardised.

    Args:
        train: An `(x, y)` pair of tensors or arrays, or a Dataset of such pairs, read once.
        test: The same for testing. By default `test_fraction` of `train`.
        val: The same for validation. By default `val_fraction` of the rest of `train`.
        task: By default classification for integer or boolean `y`, otherwise regression.
        test_fraction: Share of `train` that is held out when there is no `test`.
    """

    views = ("grid", "vector")

    def __init__(
        self,
        train: Data,
        test: Data | None = None,
        val: Data | None = None,
        task: Task | None = None,
        test_fraction: float = 0.2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.given = {"train": train, "test": test, "val": val}
        self.task, self.test_fraction = check_task(task), check_test_fraction(test_fraction)

    def read(self) -> Source:
        parts = {
            name: _read_pair(name, data)
            for name, data in self.given.items()
            if data is not None or name == "train"
        }
        for name, pair in parts.items():
            for axis, mine, trained in zip("xy", pair, parts["train"], strict=True):
                if mine.shape[1:] != trained.shape[1:]:
                    raise DataError(
                        f"A sample of {name}'s {axis} has the shape {list(mine.shape[1:])}, and "
                        f"one of train's {list(trained.shape[1:])}. Give them the same shape."
                    )
        inputs, targets = zip(*parts.values(), strict=True)
        x = torch.cat(inputs)
        y, class_names = self._targets(targets)
        rows = dict(zip(parts, torch.arange(len(x)).split(list(map(len, inputs))), strict=True))

        groups, classes = find_copies(x, y), y if class_names else None
        train, test, val = self._split(rows, groups, classes)
        return Source(x, y, train, test, val, class_names, groups=groups)

    def _split(
        self, given: dict[str, Tensor], groups: Tensor, classes: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Rows for training, testing and validation. A given test set stays whole."""

        def classes_of(rows: Tensor) -> Tensor | None:
            return None if classes is None else classes[rows]

        def mixed(rows: Tensor) -> Tensor:  # samples are often sorted, and a cap keeps the first
            return rows[self.shuffled(len(rows), classes_of(rows))]

        pool, test, val = given["train"], given.get("test"), given.get("val")
        if held_out := [rows for rows in (test, val) if rows is not None]:
            pool = self.without_copies(pool, torch.cat(held_out), groups)
        if val is not None:
            val = mixed(val if test is None else self.without_copies(val, test, groups))
        if test is not None:
            return mixed(pool), mixed(test), val
        parts = self.split_off_test(len(pool), self.test_fraction, groups[pool], classes_of(pool))
        return pool[parts[0]], pool[parts[1]], val

    def preparation(self) -> Preparation:
        _ = self.splits
        x = self._source[0].x
        return TensorPreparation(self.view, list(x.shape[1:]), x.dtype == torch.float64)

    def target_dtype(self, source: Source) -> torch.dtype:
        return torch.promote_types(source.x.dtype, super().target_dtype(source))

    def test_rows(self, source: Source) -> Tensor:
        # In the user's order, so that predictions line up with the test set that they gave.
        return super().test_rows(source).sort().values

    def _targets(self, targets: tuple[Tensor, ...]) -> tuple[Tensor, tuple[str, ...]]:
        y = torch.cat([part.double() for part in targets])
        if y.ndim > 2:
            raise DataError(f"y must be [n] or [n, outputs], not {list(y.shape)}. Flatten it.")
        real = any(part.is_floating_point() for part in targets)
        if self.task == "regression" or (self.task is None and real):
            return y, ()
        mend = "or pass task='regression'"
        if y.shape[1] > 1:
            raise DataError(
                f"y has {y.shape[1]} columns, and a sample has one class. "
                f"Turn one-hot labels into classes with argmax, {mend}."
            )
        if (wrong := y[(y < 0) | (y != y.round())]).numel():
            raise DataError(
                f"y holds the label {wrong[0]:g}. Number the classes 0, 1, 2 and so on, {mend}."
            )
        classes = int(y.max()) + 1
        if classes > max(MAX_INFERRED_CLASSES, 2 * len(y.unique())):
            raise DataError(
                f"y holds the label {classes - 1}, and most classes below it have no sample. "
                f"Number the classes 0, 1, 2 and so on, {mend}."
            )
        if classes < 2:
            raise DataError(f"Every label in y is 0. Give at least two classes, {mend}.")
        return y[:, 0].long(), tuple(map(str, range(classes)))


def _read_pair(name: str, data: Any) -> tuple[Tensor, Tensor]:
    """Finite x and y of the same length, each with at least two axes."""
    if type(data) is TensorDataset:
        data = data.tensors
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = _stack(name, data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(
            f"{name} must be an (x, y) pair, or a Dataset of such pairs that has a length, "
            f"not this {type(data).__name__}"
        )
    x, y = _as_tensor(f"{name}'s x", data[0]), _as_tensor(f"{name}'s y", data[1])
    if not (isinstance(data[0], Tensor) and x.dtype == torch.float64):
        x = x.float()
    for axis, values in {"x": x, "y": y}.items():
        _require_finite(f"{name}'s {axis}", values)
    if len(x) != len(y):
        raise DataError(
            f"{name} has {len(x)} inputs and {len(y)} targets. "
            "Put the samples along the first axis of both x and y."
        )
    return x[:, None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y


def _require_finite(name: str, values: Tensor) -> None:
    if values.ndim == 0 or values.numel() == 0:
        raise DataError(f"{name} has no samples: its shape is {list(values.shape)}")
    if not (finite := values.isfinite().reshape(len(values), -1).all(dim=1)).all():
        raise DataError(
            f"{name} holds NaN or infinity, first in sample "
            f"{int(finite.byte().argmin())}. Remove such samples or fill in their values."
        )


def _as_tensor(name: str, values: Any) -> Tensor:
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        elif not isinstance(values, Tensor):
            # A copy, as torch takes neither read-only arrays nor reversed ones.
            values = torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} must be numbers, in one shape for every sample. "
            "Encode text as numbers, and pad or crop samples of other shapes."
        ) from error
    if values.is_complex():
        raise DataError(f"{name} is complex. Make it real with torch.view_as_real.")
    return values.detach().cpu()


def _stack(name: str, dataset: Any) -> tuple[Any, Any]:
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise DataError(f"{name} is a Dataset with no samples or no length")
    samples = [dataset[index] for index in range(len(dataset))]
    if not all(isinstance(sample, tuple | list) and len(sample) == 2 for sample in samples):
        raise DataError(f"Each sample of the Dataset {name} must be an (x, y) pair")
    x, y = zip(*samples, strict=True)
    if type(x[0]).__module__.startswith("PIL."):
        raise DataError(f"The Dataset {name} gives PIL images. Give it the transform ToTensor().")
    return _as_tensor(f"{name}'s x", x) if isinstance(x[0], Tensor) else x, y

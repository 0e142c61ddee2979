"""A user's own tensors, arrays or Datasets."""

import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from zoo.data.arrays import Pair, as_tensor, match_classes, read_pair, require_finite
from zoo.data.counters import MIN_ROWS, counting, sorts
from zoo.data.in_memory import InMemory, Source, check_task, check_test_fraction
from zoo.data.points.copies import groups_of
from zoo.data.preparation import Preparation
from zoo.data.splitting import equal_rows, find_copies
from zoo.data.statistics import column_statistics, has_offset
from zoo.data.steps import Step, Task
from zoo.data.tensor_preparation import Cast, TensorPreparation
from zoo.data.windows import blocks_of_windows
from zoo.errors import DataError
from zoo.runtime.seeding import kept_generators

log = logging.getLogger(__name__)

Data = tuple[Any, Any] | Dataset
MAX_INFERRED_CLASSES = 1000
INPUT_OFFSET = 1e4
"""Inputs whose mean is more standard deviations than this from zero are centred."""


@dataclass(frozen=True, kw_only=True)
class TensorSource(Source):
    as_floats: Cast


class Tensors(InMemory):
    """Data that is already in memory. Inputs are not standardised.

    They are served as float32, or as float64 if they are such tensors. Integers stay integers for a
    model that takes no floats, such as one that starts with an `Embedding`.

    A batch is `(x, y)`. `x` is `[n, ...]` as given, or flattened in the "vector" view. `y` holds
    classes `[n]`, or numbers `[n, outputs]`.

    Args:
        train: An `(x, y)` pair of tensors or arrays, or a Dataset of such pairs, read once.
        test: The same for testing. By default `test_fraction` of `train`.
        val: The same for validation. By default `val_fraction` of the rest of `train`.
        task: By default classification for integer or boolean `y`, otherwise regression.
        test_fraction: Share of `train` that is held out when there is no `test`.
        as_is: Neither centre inputs that lie on a large offset, such as timestamps, nor refuse a
            column that counts the rows.

    Example:
        ```python
        data = Tensors((x_train, y_train), test=(x_test, y_test))
        ```
    """

    views = ("grid", "vector")

    def __init__(
        self,
        train: Data,
        test: Data | None = None,
        val: Data | None = None,
        task: Task | None = None,
        test_fraction: float = 0.2,
        *,
        as_is: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.given = {"train": train, "test": test, "val": val}
        self.task, self.test_fraction = check_task(task), check_test_fraction(test_fraction)
        self.as_is = as_is
        self._tokens = False

    def read(self) -> TensorSource:
        parts = {
            name: read_pair(name, data)
            for name, data in self.given.items()
            if data is not None or name == "train"
        }
        first = parts["train"]
        for name, pair in parts.items():
            for axis, mine, trained in ("x", pair.x, first.x), ("y", pair.y, first.y):
                if mine.shape[1:] != trained.shape[1:]:
                    raise DataError(
                        f"A sample of {name}'s {axis} has the shape {list(mine.shape[1:])}, and "
                        f"one of train's {list(trained.shape[1:])}. Give them the same shape."
                    )
        x = _joined([pair.x for pair in parts.values()])
        y, class_names = self._targets(parts)
        sizes = [len(pair.x) for pair in parts.values()]
        rows = dict(zip(parts, torch.arange(len(x)).split(sizes), strict=True))
        groups, classes = find_copies(x, y), y if class_names else None
        distinct = rows["train"][groups[rows["train"]] == rows["train"]]
        train, test, val, groups = self._split(x, rows, groups, classes)

        dtype = torch.float64 if any(pair.double for pair in parts.values()) else torch.float32
        offset = None
        if not self.as_is:
            _refuse_counter(x, y, distinct)
            offset = _offset(x, train)
        if isinstance(self.trained, TensorPreparation):
            offset = self.trained.offset
        if offset is None and x.is_floating_point():
            x = x.to(dtype)
            require_finite("x", x)  # float64 may overflow
        return TensorSource(
            x, y, train, test, val, class_names, groups=groups, as_floats=Cast(dtype, offset)
        )

    def trained_source(self, source: Source) -> Source:
        """Labels without names are taken to be the model's own."""
        sides = source.class_names, self.trained_classes
        is_named = all(names != tuple(map(str, range(len(names)))) for names in sides)
        return super().trained_source(source) if is_named else source

    @property
    def _as_floats(self) -> Cast:
        return cast(TensorSource, self.source).as_floats

    def decoding(self) -> list[Step]:
        return [Cast(torch.int64) if self._serves_tokens else self._as_floats]

    @property
    def _serves_tokens(self) -> bool:
        return self._tokens and not self.source.x.is_floating_point()

    def suit(self, model: nn.Module) -> None:
        """Serve integers as they are if the model runs on them, and not on floats."""
        if self.source.x.is_floating_point():
            return
        for tokens in (False, True):
            trial = self.capped()
            trial._tokens = tokens
            if _runs(model, trial):
                if tokens != self._tokens:
                    self._tokens, self._loaded = tokens, None
                return

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer and not self._tokens:
            task = self.trainer.lightning_module
            self.suit(getattr(task, "model", task))

    def as_given(self, batch: Any) -> Any:
        """With the targets in the shape and type that a user's own training step expects.

        Floats that were not given as tensors get the inputs' type, as NumPy's are all float64.
        """
        (x, y), train = batch, cast(Any, self.given["train"])
        if not hasattr(self, "_target"):
            with kept_generators():
                given = train[0][1] if isinstance(train, Dataset) else train[1]
            first = given[0] if isinstance(given, list | tuple) else given
            target = as_tensor("y", given)
            if target.is_floating_point() and not isinstance(first, Tensor):
                target = target.to(self._as_floats.dtype)
            self._target = target if isinstance(train, Dataset) else target[0]
        if y.shape[1:].numel() != self._target.numel():  # mixed labels have more
            return batch
        return [x, y.reshape(len(y), *self._target.shape).to(self._target.dtype)]

    def _split(
        self, x: Tensor, given: dict[str, Tensor], groups: Tensor, classes: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Rows for training, testing and validation, and their groups. A given test set stays."""

        def classes_of(rows: Tensor) -> Tensor | None:
            return None if classes is None else classes[rows]

        def mixed(rows: Tensor) -> Tensor:  # samples are often sorted, and a cap keeps the first
            return rows[self.shuffled(len(rows), classes_of(rows))]

        equal = cache(partial(equal_rows, x))

        def is_within(rows: Tensor, others: Tensor) -> bool:
            shares = torch.isin(groups[rows], groups[others]).any()
            return bool(shares and torch.isin(equal()[rows], equal()[others]).all())

        pool, test, val = given["train"], given.get("test"), given.get("val")
        if held_out := [rows for rows in (test, val) if rows is not None]:
            # Repeats by chance must not be all that is left of a set that was given twice.
            others = torch.cat(held_out)
            pool = self.without_copies(pool, others, equal() if is_within(pool, others) else groups)
        if val is not None:
            # Validating on the test set, or on a part of it, is the user's own choice.
            if test is not None and not is_within(val, test):
                val = self.without_copies(val, test, groups)
            val = mixed(val)
        if self.split != "random" and (test is None or (val is None and self.val_fraction)):
            count = 1 if classes is None else len(classes.unique())
            if (blocks := blocks_of_windows(x[: len(given["train"])].numpy(), count)) is not None:
                pool, groups = _in_blocks(pool, groups, torch.from_numpy(blocks), test is None)
        if test is not None:
            return mixed(pool), mixed(test), val, groups
        parts = self.split_off_test(len(pool), self.test_fraction, groups[pool], classes_of(pool))
        return pool[parts[0]], pool[parts[1]], val, groups

    def preparation(self) -> Preparation:
        floats, tokens = self._as_floats, self._serves_tokens
        shape, double = list(self.source.x.shape[1:]), floats.dtype == torch.float64
        return TensorPreparation(
            self.view, shape, double, tokens, None if tokens else floats.offset
        )

    def target_dtype(self, source: Source) -> torch.dtype:
        return torch.promote_types(self._as_floats.dtype, super().target_dtype(source))

    def test_rows(self, source: Source) -> Tensor:
        # In the user's order, so that predictions line up with the test set that they gave.
        return super().test_rows(source).sort().values

    def _targets(self, parts: dict[str, Pair]) -> tuple[Tensor, tuple[str, ...]]:
        targets = [pair.y for pair in parts.values()]
        y = _joined(targets)
        y = y if y.is_floating_point() else y.double()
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
        labels, names = match_classes(
            {name: pair.y.long() for name, pair in parts.items()}, self.given
        )
        classes = int(labels.max()) + 1
        if classes > max(MAX_INFERRED_CLASSES, 2 * len(y.unique())):
            raise DataError(
                f"y holds the label {classes - 1}, and most classes below it have no sample. "
                f"Number the classes 0, 1, 2 and so on, {mend}."
            )
        if classes < 2:
            raise DataError(f"Every label in y is 0. Give at least two classes, {mend}.")
        return labels, tuple(names[:classes] or map(str, range(classes)))


def _in_blocks(
    pool: Tensor, groups: Tensor, blocks: Tensor, needs_test: bool
) -> tuple[Tensor, Tensor]:
    """The windows that lie within a block, and the groups with each block as one."""
    kept = pool[blocks[pool] >= 0]
    if len(blocks[kept].unique()) < 2:
        if needs_test:
            raise DataError(
                "The samples are windows of one short recording, so a test set would share frames "
                "with training. Give a test set, or pass datamodules.Tensors(..., split='random')."
            )
        return pool, groups
    log.warning(
        "The samples are overlapping windows, and are split in blocks. Left out %d between those",
        len(pool) - len(kept),
    )
    copies = torch.stack([torch.arange(len(groups)), groups], 1)
    neighbours = torch.stack([kept[:-1], kept[1:]], 1)[blocks[kept].diff() == 0]
    return kept, torch.from_numpy(groups_of(len(groups), copies.numpy(), neighbours.numpy())).long()


def _joined(parts: list[Tensor]) -> Tensor:
    """In float64 where their types differ, since float32 would round large integers."""
    floats = {part.dtype if part.is_floating_point() else None for part in parts}
    return torch.cat([part.double() if len(floats) > 1 else part for part in parts])


def _offset(x: Tensor, rows: Tensor) -> Tensor | None:
    """The mean of each channel, or else of each last index, where float32 would lose its signal."""
    is_large = x.dtype in (torch.int32, torch.int64) and not -(2**24) <= x.min() <= x.max() <= 2**24
    if x.dtype != torch.float64 and not is_large:
        return None
    some = x[rows[: max(2**22 // x[0].numel(), 100)]]  # they are shuffled, and any near value does
    for axis in sorted({1, x.ndim - 1}):
        mean, std = column_statistics(some.movedim(axis, -1).flatten(0, -2))
        if (far := has_offset(mean, std, INPUT_OFFSET)).any():
            log.info("x lies on an offset of %.6g, which is subtracted", mean[far][0])
            # Beside such channels, one that is constant at the offset would drown them.
            far |= mean.abs() > INPUT_OFFSET * std[far].min().maximum(std)
            return mean.where(far, 0).view(-1, *[1] * (x.ndim - 1 - axis))
    return None


def _refuse_counter(x: Tensor, y: Tensor, rows: Tensor) -> None:
    """The model's size is fixed, so the column cannot be left out as a table's is."""
    if x.ndim != 2 or x.shape[1] < 2:
        return
    top = x[rows[:MIN_ROWS]].double().sort(dim=0).values
    for at in ((top % 1 == 0).all(0) & (top.diff(dim=0) > 0).all(0)).nonzero()[:, 0].tolist():
        column = x[rows, at].double().numpy()
        if counting(column) == "yes" and sorts(column, y[rows].double().numpy()):
            raise DataError(
                f"x[:, {at}] counts the rows, which are sorted by y, so it gives the answer away. "
                "Remove that column. If it is a feature, pass datamodules.Tensors(..., as_is=True)."
            )


def _runs(model: nn.Module, data: Tensors) -> bool:
    """Whether the model takes the data's inputs. Its mode and the random state are kept."""
    modes = {module: module.training for module in model.modules()}
    device = next(model.parameters(), torch.empty(0)).device
    try:
        with torch.no_grad(), kept_generators():
            model.eval()(cast(Any, data.splits.train).__getitems__([0, 0])[0].to(device))
    except Exception:  # A fault that is not the type's shows again in training.
        return False
    finally:
        for module, mode in modes.items():
            module.training = mode
    return True

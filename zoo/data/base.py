"""What every datamodule shares: views, seeded splits, caps and loaders."""

import copy
import logging
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, cast, get_args

import platformdirs
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from zoo.data import splitting
from zoo.data.namespaces import OneNamespace
from zoo.data.preparation import DataSpec, Preparation, View
from zoo.data.sampler import Position, SeededBatches, resumable_loader
from zoo.data.settings import Snapshot, is_argument
from zoo.data.splitting import Ids, Split
from zoo.data.workers import pinning
from zoo.errors import DataError, require_counts
from zoo.runtime.documents import Keywords, State

log = logging.getLogger(__name__)

Origin = Literal["fixed", "drawn", "latest", "generated"]
"""Where a test set comes from: with the data, by the seed, from its end in time, or made anew."""

LOADER_SETTINGS = frozenset({"batch_size", "num_workers", "trainer"})
"""These attributes may change without a change of any sample."""


@dataclass(frozen=True)
class Description:
    """What a model, a task and a report need to know of the data."""

    task: str
    """One of "classification", "regression", "segmentation", "flow" and "operator"."""
    sizes: Keywords
    """Constructor arguments that a model may ask for by name, such as `in_features`."""
    task_arguments: Keywords = field(default_factory=dict)
    """Constructor arguments of the task, such as `num_classes` or `target_mean`."""
    class_names: tuple[str, ...] = ()
    """The name of each class, in the order of their numbers. Other tasks have none."""
    target_name: str = "target"
    """What reports and predictions call the target."""


@dataclass(frozen=True)
class Splits:
    """What `DataModule.load` returns: the samples of each split, and their description."""

    description: Description
    """What a model, a task and a report need to know of these samples."""
    train: Dataset
    """The training samples as they are scored: not augmented."""
    val: Dataset
    """The validation samples, of which there may be none."""
    tests: dict[str, Dataset]
    """The test set under the key "test", then any others, such as another resolution."""
    augmented: Dataset | None = None
    """The training samples as training sees them, where that differs."""


class DataModule(OneNamespace, LightningDataModule, ABC):
    """The base of all datamodules. A subclass names its `views` and implements `load`.

    This class then gives the loaders, their sharding among devices, and exact resuming. After a
    change of a public attribute, such as `data.seed = 1`, the data is loaded anew.

    Args:
        root: Folder that holds the data sets. By default $ZOO_DATA, then the user's cache folder.
        view: How a sample is served. A model's class sets it; by default the data's own.
        batch_size: The number of samples in a batch, on each device.
        val_fraction: Share of the training data that is held out for validation.
        max_train_samples: Train on at most this many samples. Validation shrinks in proportion.
        train_subset: Train on so many of those samples, for a learning curve. A smaller subset
            lies within a larger one, and the validation and test sets stay as they are. Images
            keep the channels' mean and standard deviation of all those samples, so that one kernel
            serves each size. Every other statistic is the subset's own.
        max_test_samples: Test on at most this many samples.
        seed: Seed of the splits.
        split: "stratified" keeps copies of a sample on one side, and each class in its share.
            "random" draws samples one by one, regardless of both.
        test_folds: Deal the samples to so many folds, and test on one, in place of a random share.
        test_fold: Which of them, from 0.
        transform: Applied to each input of every split.
        train_transform: Applied to each input during training only, before `transform`.
        num_workers: The number of processes that load batches.
    """

    views: ClassVar[tuple[View, ...]]
    is_table: ClassVar[bool] = False
    """Whether its samples are rows that a run can recognise in another file."""
    trained: Preparation | None = None
    """A trained model's, whose statistics and classes replace the data's own. See `as_trained`."""
    trained_classes: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        root: str | Path | None = None,
        view: View | None = None,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        max_train_samples: int | None = None,
        train_subset: int | None = None,
        max_test_samples: int | None = None,
        seed: int = 0,
        split: Split = "stratified",
        test_folds: int | None = None,
        test_fold: int = 0,
        transform: Callable | None = None,
        train_transform: Callable | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if not 0 <= val_fraction < 1:
            raise DataError(f"val_fraction must be at least 0 and below 1, not {val_fraction}")
        if split not in get_args(Split):
            raise DataError(f"split must be 'stratified' or 'random', not {split!r}")
        require_counts(
            batch_size=batch_size,
            max_train_samples=max_train_samples,
            train_subset=train_subset,
            max_test_samples=max_test_samples,
        )
        root = root or os.environ.get("ZOO_DATA") or platformdirs.user_cache_dir("continuum-zoo")
        self.root = Path(root).expanduser()
        self.batch_size, self.num_workers = batch_size, num_workers
        self.val_fraction, self.seed, self.split = val_fraction, seed, split
        self.max_train_samples, self.max_test_samples = max_train_samples, max_test_samples
        self.train_subset = train_subset
        self.transform, self.train_transform = transform, train_transform
        self.test_folds, self.test_fold = test_folds, test_fold
        self._test_draw: list[tuple[Origin, int]] = []  # copies share it, as they may a reading
        self._training_seed = seed
        self._fixed_seed: int | None = None
        self.serve(view or self.views[0])

    def __setattr__(self, name: str, value: object) -> None:
        # An argument that the constructor has turned into something else would be set in vain.
        is_unkept = name not in vars(self) and not hasattr(type(self), name)
        is_from_outside = is_unkept and sys._getframe(1).f_locals.get("self") is not self
        if is_from_outside and is_argument(type(self), name):
            kind = type(self).__name__
            raise AttributeError(
                f"{kind} takes {name} only when it is built. Build another: {kind}({name}=...)."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        """Without the Trainer: a loader's worker that is not forked gets this object by pickle."""
        return vars(self) | {"trainer": None}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @abstractmethod
    def load(self) -> Splits:
        """Read the data, and return its splits in `self.view` and within the caps.

        It is called when the splits are first needed, and again after a setting has changed.
        Statistics must come from the capped training part alone.
        """

    def preparation(self) -> Preparation | None:
        """How raw input becomes a sample of `self.view`. Without it a model takes batches only."""
        return None

    def sources(self) -> Sequence[Path | str] | None:
        """What identifies the data, once the splits are loaded.

        These are the files that the samples come from, in a fixed order, and as text whatever is
        taken from a name, such as a file's class or split. Generated data has none. With None, a
        run identifies the data by reading every sample once.
        """
        return None

    def collate(self, samples: Any) -> Any:
        return default_collate(samples)

    def batch_of(self, samples: Any, rows: list[int]) -> Any:
        """Return some samples of a split. A loader would start workers, and draw random numbers."""
        fetch = getattr(samples, "__getitems__", None)
        return self.collate(fetch(rows) if fetch else [samples[row] for row in rows])

    def serve(self, view: View, model_transform: Callable | None = None) -> None:
        """Serve a model's view, with its own last step for each sample, such as neighbour lists."""
        if view not in self.views:
            raise DataError(
                f"{type(self).__name__} has no {view!r} view. "
                f"Use a model that takes its {' or '.join(map(repr, self.views))} view."
            )
        self.view, self.model_transform = view, model_transform
        self._loaded: tuple[Splits, Snapshot] | None = None

    def suit(self, model: nn.Module) -> None:
        """Serve inputs in the type that a model takes, where the data leaves a choice."""

    def capped(self, **caps: int | None) -> Self:
        """Return a copy within further caps, whose splits are subsets of these.

        Args:
            caps: Such as `max_train_samples=500`. A cap that is lower already stays.
        """
        require_counts(**caps)
        subset = copy.copy(self)
        subset._loaded = None
        for name, cap in caps.items():
            if cap is not None:
                if not hasattr(self, name):
                    raise DataError(f"{type(self).__name__} cannot be capped by {name}")
                setattr(subset, name, min(cap, getattr(self, name) or cap))
        return subset

    def without_subset(self) -> Self:
        """Return a copy with all the training samples that `train_subset` chooses from."""
        whole = self.capped()
        whole.train_subset = None
        return whole

    def as_trained(self, trained_on: DataSpec | None) -> Self:
        """A copy that is prepared as a task's training data was: with its statistics and classes.

        Data that cannot be is refused when it loads. `trained_on` is the task's attribute.
        """
        if not (trained_on and trained_on.preparation):
            return self
        other = self.capped()
        other.trained, other.trained_classes = trained_on.preparation, trained_on.class_names
        return other

    def trained_labels(self, class_names: Sequence[str]) -> list[int]:
        """The trained model's number for each of these classes."""
        labels = {name: label for label, name in enumerate(self.trained_classes)}
        if new := [name for name in class_names if name not in labels]:
            raise DataError(
                f"The model was trained on other classes, and not on {new[0]!r}. "
                "Leave that class out, or fine-tune the model by --pretrained."
            )
        return [labels[name] for name in class_names]

    def shuffled(self, count: int, classes: Ids = None) -> Tensor:
        """The seeded order of so many samples. Every prefix, and so every cap, is stratified."""
        order = torch.randperm(count, generator=torch.Generator().manual_seed(self.seed))
        return self._stratified(order, classes)

    def set_aside(
        self, order: Tensor, held: int, groups: Ids = None, classes: Ids = None
    ) -> tuple[Tensor, Tensor]:
        """Split shuffled samples into the rest and about `held` others, as `split` asks.

        Args:
            order: Numbers of samples, which index `groups` and `classes`.
            held: How many to set aside. Groups may make it a few more or fewer, or none.
            groups: A number for each sample. Samples with the same number stay on one side.
            classes: Each sample's class. Every prefix of either side has each in its share.
        """
        if self.split == "random" or (groups is None and classes is None):
            return order[held:], order[:held]
        rest, aside = splitting.set_aside(order, held, groups, classes)
        return self._stratified(rest, classes), self._stratified(aside, classes)

    def split_off_test(
        self, count: int, test_fraction: float, groups: Ids = None, classes: Ids = None
    ) -> tuple[Tensor, Tensor]:
        """Indices for training and for testing, shuffled, so that a cap keeps a fair sample."""
        if count < 2:
            raise DataError(f"A training and a test set need at least 2 samples, not {count}")
        if self.test_folds is not None:
            rest, test = self._split_off_fold(count, groups, classes)
        else:
            held = max(_held(count, test_fraction), 1)
            rest, test = self.set_aside(self.shuffled(count), held, groups, classes)
        self._test_draw[:] = [("drawn", len(rest))]
        if not len(test):
            within = "" if classes is None else " within each class"
            raise DataError(
                f"The {count:,} samples are copies of a single one{within}, which leaves none to "
                "test on. Give more samples, or pass --data.split random to part copies."
            )
        return rest, test

    def split_off_latest(self, times: Tensor, test_fraction: float) -> tuple[Tensor, Tensor]:
        """Indices for training and for testing, each from the latest back, by the samples' times.

        With `test_folds` k, time is cut into k + 1 blocks. Fold 0 tests on the last, fold 1 on the
        one before, and so on. Each trains on all that came earlier.
        """
        rest = torch.arange(len(times))
        held = [max(_held(len(times), test_fraction), 1)]
        if self.test_folds is not None:
            held = [max(len(times) // (self._checked_folds() + 1), 1)] * self.test_folds
        parts = []
        for count in held:
            rest, test = splitting.cut_in_time(rest, times, count)
            parts.append((rest, test))
        if not all(len(test) for _, test in parts):
            raise DataError(
                f"The samples have {len(times.unique()):,} distinct times, which do not make "
                f"{len(held) + 1:,} blocks of about one size. Give finer times, or fewer splits."
            )
        rest, test = parts[self.test_fold if self.test_folds else 0]
        self._test_draw[:] = [("latest", len(rest))]
        return rest, test

    def _split_off_fold(self, count: int, groups: Ids, classes: Ids) -> tuple[Tensor, Tensor]:
        order, strata = self.shuffled(count), () if self.split == "random" else (groups, classes)
        folds = splitting.folds_of(order, self._checked_folds(), *strata)
        if (most := int(folds.max()) + 1) < self._checked_folds():
            raise DataError(
                f"The {count:,} samples allow at most {most:,} folds, and not {self.test_folds:,}: "
                "a group or a sample's copies are never parted, and a class's only one is never "
                "tested on. Ask for fewer folds."
            )
        is_tested = folds == self.test_fold
        rest, test = (self._stratified(order[side], classes) for side in (~is_tested, is_tested))
        return rest, test

    def _checked_folds(self) -> int:
        folds = self.test_folds or 0
        if not (folds >= 2 and 0 <= self.test_fold < folds):
            raise DataError(
                "test_folds must be at least 2, and test_fold one of them, counted from 0: "
                f"not {self.test_fold} of {self.test_folds}"
            )
        return folds

    @property
    def test_origin(self) -> Origin:
        """Where the test set comes from, which tells what another seed or fold would change."""
        _ = self.splits
        if self._test_draw:
            return self._test_draw[0][0]
        return "generated" if type(self).sources(self) == [] else "fixed"

    @property
    def untested_samples(self) -> int:
        """How many samples a drawn test set leaves for training and validation, before any cap."""
        train, val = (cast(Sized, part or ()) for part in (self.splits.train, self.splits.val))
        return (self._test_draw[0][1] if self._test_draw else 0) or len(train) + len(val)

    def _note_own_draw(self, untested: int = 0) -> None:
        """Record that the seed draws the test set, for data that does not use `split_off_test`."""
        if self.test_folds is not None:
            raise DataError(f"{type(self).__name__} has no folds. --splits N draws N test sets.")
        self._test_draw[:] = [("drawn", untested)]

    def test_clusters(self) -> Tensor | None:
        """Return a number for each test sample, if some depend on each other: those share one."""
        return None

    def hold_out(
        self, count: int, groups: Ids = None, classes: Ids = None
    ) -> tuple[Tensor, Tensor]:
        """Split the training data into samples to train on and samples to validate on.

        The cap keeps the first samples, of each of the `classes` if they are given. So the caller's
        samples must not be sorted by anything else.

        Args:
            count: The number of samples.
            groups: A number for each sample, `[count]`. Samples with the same one stay on one side.
            classes: Each sample's class, `[count]`. Both sides have each class in its share.

        Returns:
            The indices for training and for validation, each in rising order and within the cap.
        """
        held = _held(count, self.val_fraction)
        rest, val = self.set_aside(self.shuffled(count), held, groups, classes)
        kept, held = self.within_caps(rest, val)
        train = self._stratified(rest.sort().values, classes)[:kept]
        return train.sort().values, val[:held].sort().values

    def within_caps(self, train: Sized, val: Sized) -> tuple[int, int]:
        """Return how many of these training and validation samples to keep, from the first on."""
        capped = min(len(train), self.max_train_samples or len(train))
        return min(capped, self.train_subset or capped), -(-len(val) * capped // len(train))

    def without_copies(self, rows: Tensor, others: Tensor, groups: Ids) -> Tensor:
        """The `rows` that have no copy among `others`, a set that the user has held out.

        Where the two hold the very same samples, the user means to score on them, and all stay.
        """
        if self.split == "random" or groups is None:
            return rows
        ids = torch.as_tensor(groups)
        copied = torch.isin(ids[rows], ids[others])
        if not copied.any():
            return rows
        if copied.all():
            if not torch.isin(ids[others], ids[rows]).all():
                raise DataError(
                    f"The held-out samples include all {len(rows):,} that they are held out from. "
                    "Give sets that share no sample, or pass --data.split random."
                )
            log.warning("The held-out set is the %d samples that it is held out from", len(rows))
            return rows
        log.warning("Left out %d samples that have a copy in a held-out set", int(copied.sum()))
        return rows[~copied]

    def _stratified(self, order: Tensor, classes: Ids) -> Tensor:
        return order if self.split == "random" else splitting.stratified(order, classes)

    @property
    def splits(self) -> Splits:
        if self._loaded is None or not self._loaded[1].holds_for(self):
            self.prepare_data()
            splits = self.load()
            if self.test_fold or self.test_folds is not None:
                self._checked_folds()
                if not self._test_draw:
                    raise DataError(
                        f"This {type(self).__name__} has a test set of its own, and so no folds. "
                        "Give it all the samples as one set, or leave the folds out."
                    )
            self._loaded = splits, Snapshot(self, LOADER_SETTINGS)
        return self._loaded[0]

    @property
    def description(self) -> Description:
        return self.splits.description

    def drops_last(self, count: int) -> bool:
        """Whether shuffled epochs over so many samples leave out their last, short batch."""
        return False

    def loader(self, samples: Dataset, shuffle: bool = False) -> DataLoader:
        """Return a loader of all the samples, such as `self.splits.val`, on every rank."""
        return DataLoader(
            samples,
            batch_size=self.batch_size,  # by name, or Lightning cannot rebuild it to predict
            shuffle=shuffle,
            drop_last=shuffle and self.drops_last(len(samples)),  # type: ignore[arg-type]
            collate_fn=self.collate,
            num_workers=self.num_workers,
        )

    def rank_loader(self, samples: Dataset, rank: int, ranks: int) -> DataLoader:
        """One rank's part of `loader(samples)`, for scoring. Its last batch may be a filler."""
        batches = SeededBatches(self.loader(samples), self.seed, shuffle=False, per_step=1)
        return self._sharded(batches, rank, ranks, _start)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer:
            seed = _drawn_seed() if self._fixed_seed is None else self._fixed_seed
            self._training_seed = self.trainer.strategy.broadcast(seed)

    def fix_training_seed(self) -> None:
        """Draw now the seed of the order, augmentation and dropout, which `fit` draws otherwise."""
        self._fixed_seed = _drawn_seed()

    def state_dict(self) -> State:
        return {"training_seed": self._training_seed}

    def load_state_dict(self, state_dict: State) -> None:
        self._training_seed = state_dict["training_seed"]

    def train_dataloader(self) -> DataLoader:
        loader = self.loader(self.splits.augmented or self.splits.train, shuffle=True)
        if not (trainer := self._running_trainer):
            return self._pinned(loader, torch.cuda.is_available())
        per_step = trainer.world_size * trainer.accumulate_grad_batches
        batches = SeededBatches(loader, self._training_seed, shuffle=True, per_step=per_step)
        return self._sharded(
            batches, trainer.global_rank, trainer.world_size, partial(_position, trainer)
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        # Lightning skips validation for an empty list, and warns of an empty loader.
        data = self._scored_data
        return data._scored_loader(data.splits.val) if data.splits.val else []

    def test_dataloader(self) -> DataLoader | dict[str, DataLoader]:
        data = self._scored_data
        loaders = {name: data._scored_loader(part) for name, part in data.splits.tests.items()}
        return loaders if len(loaders) > 1 else loaders["test"]

    def predict_dataloader(self) -> DataLoader:
        data = self._scored_data
        return data._pinned(data.loader(data.splits.tests["test"]), torch.cuda.is_available())

    @property
    def _scored_data(self) -> Self:
        """This data as the running Trainer's task takes it, which may have learnt from other."""
        trainer = self._running_trainer
        if not trainer or trainer.state.fn == "fit" or self.trained:
            return self
        other = self.as_trained(getattr(trainer.lightning_module, "trained_on", None))
        if not (other.trained and (own := self.preparation())):
            return self
        has_same_classes = other.trained_classes == self.description.class_names
        return self if has_same_classes and own.equals(other.trained) else other

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def _scored_loader(self, samples: Dataset) -> DataLoader:
        if trainer := self._running_trainer:
            return self.rank_loader(samples, trainer.global_rank, trainer.world_size)
        return self._pinned(self.loader(samples), torch.cuda.is_available())

    def _pinned(self, loader: DataLoader, for_gpu: bool) -> DataLoader:
        """Pin its batches for a Trainer that runs on CUDA. Without a Trainer, `for_gpu` decides."""
        if trainer := self._running_trainer:
            for_gpu = trainer.strategy.root_device.type == "cuda"
        return pinning(loader) if for_gpu else loader

    def _sharded(
        self, batches: SeededBatches, rank: int, ranks: int, position: Position
    ) -> DataLoader:
        has_epochs = bool((trainer := self._running_trainer) and trainer.state.fn == "fit")
        loader = resumable_loader(
            batches,
            rank,
            ranks,
            position,
            num_workers=self.num_workers,
            persistent_workers=has_epochs and self.num_workers > 0,
        )
        return self._pinned(loader, torch.cuda.is_initialized())


def _held(count: int, fraction: float) -> int:
    return min(math.ceil(round(count * fraction, 6)), count - 1)


def _drawn_seed() -> int:
    return int(torch.randint(2**32, ()))


def _start() -> tuple[int, int]:
    return 0, 0


def _position(trainer: Trainer) -> tuple[int, int]:
    return trainer.current_epoch, trainer.fit_loop.batch_idx + 1

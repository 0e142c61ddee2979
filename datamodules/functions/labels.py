"""Functions with a class or some numbers each, from a user's own files."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from datamodules.functions.pairs import FunctionPairs
from zoo.data.base import Description, Splits
from zoo.data.functions.files.archive import Archive
from zoo.data.functions.files.labels import LabelFile
from zoo.data.functions.files.reading import PairFile
from zoo.data.functions.labelled import Labelled, LabelPreparation
from zoo.data.functions.module import present
from zoo.data.functions.preparation import domain_of, place_of
from zoo.data.functions.samples import Pairs
from zoo.data.functions.statistics import pair_statistics, weight_scale
from zoo.data.in_memory import check_task
from zoo.data.statistics import column_statistics
from zoo.data.steps import Task
from zoo.errors import DataError
from zoo.runtime.documents import Keywords


class FunctionLabels(FunctionPairs):
    """Functions with a class or some numbers each, such as spectra with their concentrations.

    Files and folders are read as by `FunctionPairs`, whose options it takes. `targets` names arrays
    or HDF5 attributes with a class or a row of numbers for each sample. Meshes need no `inputs`.

    A batch is `(x, y)`. `x` has the model's arguments, with `values` `[n, channels, *points]` in
    standard units. On meshes and masked grids their last channel is 1, and so tells the shape.

    Args:
        task: By default classification for integers, booleans or text, otherwise regression.

    Example:
        ```python
        data = FunctionLabels("wine.npz", inputs="spectra", points="nm", targets="alcohol")
        ```
    """

    views = ("grid", "vector")  # type: ignore[assignment]
    _labels: list[np.ndarray]
    """The targets of each file, as numbers."""
    _codes: dict[str, int]
    """The number of each class, if they are text."""

    def __init__(self, *args: Any, task: Task | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.task = check_task(task)
        if self.keys.trajectories or self.keys.queries or self.unpaired:
            raise DataError("trajectories, queries and unpaired are for FunctionPairs")

    def preparation(self) -> LabelPreparation:
        return cast(Labelled, self.splits.train).preparation

    @property
    def resolutions(self) -> None:
        return None

    def open(self, archive: Archive, like: PairFile | None = None) -> LabelFile:
        if isinstance(like, LabelFile):
            scattered = like.points.coordinates.scattered
            file = LabelFile(
                archive, self.keys, self.options, scattered, like.has_shapes, like.codes
            )
            if file.has_text != like.has_text:
                raise archive.error("its targets and training's must both be text, or numbers.")
            self._labels.append(file.labels())
            return file
        trained = self.trained if isinstance(self.trained, LabelPreparation) else None
        known = (not trained.takes_grids, trained.has_shapes) if trained else ()
        file = LabelFile(archive, self.keys, self.options, *known)
        self._labels, self._has_shapes = [labels := file.labels()], file.has_shapes
        self._codes = file.codes
        task = self.task or ("regression" if labels.dtype.kind == "f" else "classification")
        if self.trained:
            task = "classification" if self.trained_classes else "regression"
        if file.has_text and (task == "regression" or labels.shape[1] > 1):
            raise archive.error("text can only be predicted as one class for each sample.")
        self._classes = None
        if task == "classification":
            self._classes = torch.from_numpy(np.unique(labels[:, 0], return_inverse=True)[1])
        return file

    def class_values(self) -> dict[str, float]:
        """What stands for each class of the files, or of the trained model. Numbers have none."""
        if self._classes is None:
            return {}
        labels = np.vstack(self._labels).astype(float)
        values = np.unique(labels)
        is_whole = (values % 1 == 0).all() and (values.astype(np.float32) == values).all()
        if (
            labels.shape[1] > 1
            or not is_whole
            or not (self.trained or 1 < len(values) <= len(labels) / 2)
        ):
            raise DataError(
                f"{self.path}: the targets have {len(values):,} values in {labels.shape[1]} "
                "columns, and classes are a few names or whole numbers in one. For numbers, pass "
                "--data.task regression."
            )
        found = dict(sorted(self._codes.items())) or {str(int(v)): int(v) for v in values}
        if self.trained:
            self.trained_labels(list(found))
        names = self.trained_classes if self.trained else found
        return {name: float(found.get(name, math.nan)) for name in names}

    def splits_of(self, pairs: Pairs, tests: dict[str, Pairs], target_name: str) -> Splits:
        transforms, values = present(self.transform, self.model_transform), self.class_values()
        names = tuple(values)
        parts = self.training_and_validation(pairs.samples)
        train, val = (replace(pairs, samples=part, transforms=transforms) for part in parts)
        preparation = self.prepared(train)
        classes = torch.tensor(list(values.values())) if names else None

        def served(part: Pairs) -> Labelled:
            return Labelled(part, preparation, classes)

        x, _ = served(train)[0]
        sizes: Keywords = {"out_features": len(names) or pairs.targets.shape[1]}
        if isinstance(x, Tensor):  # whose length would differ at another resolution
            sizes, tests = sizes | {"in_features": x.shape[1]}, {"test": tests["test"]}
        else:
            sizes |= {"in_channels": x["values"].shape[1], "domain": domain_of(preparation.points)}
        arguments: Keywords = {"num_classes": len(names)}
        if not names:
            mean, std = column_statistics(train.targets[train.samples][..., 0])
            arguments = {"target_mean": mean.tolist(), "target_std": std.tolist()}
        task = "classification" if names else "regression"
        augmented = self.augmented(train)
        return Splits(
            Description(task, sizes, arguments, names, target_name),
            served(train),
            served(val),
            {name: served(replace(test, transforms=transforms)) for name, test in tests.items()},
            augmented and served(augmented),
        )

    def prepared(self, train: Pairs) -> LabelPreparation:
        if isinstance(self.trained, LabelPreparation):
            return self.trained
        statistics = pair_statistics(train)
        mean, std = statistics["input_mean"], statistics["input_std"]
        if self._has_shapes:
            mean[-1], std[-1] = 0.0, 1.0
        return LabelPreparation(
            view=self.view,
            points=place_of(train.points) | self._grids[0],
            queries=place_of(train.queries),
            out_channels=train.targets.shape[1],
            frames=list(self.options.frames),
            equal_weights=self.options.equal_weights,
            given_domain=self.options.domain is not None,
            mean=mean,
            std=std,
            weight_scale=weight_scale(train),
            has_shapes=self._has_shapes,
            **self._layout,
        )

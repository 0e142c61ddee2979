"""What the datamodules of function pairs share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

from torch import Tensor

from zoo.data.base import DataModule, Description, Splits
from zoo.data.functions.preparation import FunctionPreparation, domain_of, place_of, same_points
from zoo.data.functions.samples import Batch, Pairs, Sampling
from zoo.data.functions.statistics import pair_statistics
from zoo.data.functions.views import in_view


class FunctionData(DataModule):
    """Serves batches `(x, y, y_weights)` in their own units, for a task to call `model(**x)`."""

    views = ("grid", "vector", "points")
    roles: ClassVar[dict[str, list[str]]] = {"inputs": ["f:nx"]}
    """What generated data calls its arrays, for a user's file to be predicted."""

    def preparation(self) -> FunctionPreparation:
        train = cast(Pairs, self.splits.train)
        return FunctionPreparation(
            self.view,
            self.roles,
            {role: [1] * len(specs) for role, specs in self.roles.items()},
            place_of(train.points),
            None if same_points(train.points, train.queries) else place_of(train.queries),
            len(self.description.task_arguments["target_mean"]),
        )

    @property
    def resolutions(self) -> list[list[int]] | None:
        """The training points along each axis, of the inputs and of the targets."""
        if isinstance(trained := self.trained, FunctionPreparation):
            grids = [place["axes"] for place in trained.places]
            if all(grids):
                return [list(map(len, axes)) for axes in grids]
        train = cast(Pairs, self.splits.train)
        return [resolution_of(side, len(train)) for side in (train.points, train.queries)]

    @property
    def formula(self) -> str:
        """The name of the classical operator that gives the targets, if one does."""
        return ""

    def sources(self) -> Sequence[Path | str]:
        return []

    def collate(self, samples: Any) -> Batch:
        return samples  # The data sets cut whole batches.

    def splits_of(self, pairs: Pairs, tests: dict[str, Pairs], target_name: str) -> Splits:
        """Hold out validation samples, apply caps and transforms, and describe the rest."""
        transforms = present(
            self.transform, None if self.view == "points" else self.model_transform
        )
        train, val = (
            replace(pairs, samples=samples, transforms=transforms)
            for samples in self.training_and_validation(pairs.samples)
        )
        tests = {
            name: replace(
                test, samples=test.samples[: self.max_test_samples], transforms=transforms
            )
            for name, test in tests.items()
        }
        arguments = self.task_arguments(train)
        sizes = {
            "in_channels": len(arguments["input_mean"]),
            "out_channels": len(arguments["target_mean"]),
            "domain": pairs.points.domain,
            "out_domain": pairs.queries.domain,
        }
        if isinstance(self.trained, FunctionPreparation):  # the model's bases lie on these
            sizes["domain"], sizes["out_domain"] = map(domain_of, self.trained.places)
        description = Description("operator", sizes, arguments, target_name=target_name)
        description, tests = in_view(self.view, description, pairs, tests)
        return Splits(description, train, val, dict(tests), self.augmented(train))

    def training_and_validation(self, samples: Tensor) -> list[Tensor]:
        return [samples[part] for part in self.hold_out(len(samples))]

    def task_arguments(self, train: Pairs) -> dict[str, Any]:
        return pair_statistics(train)

    def augmented(self, train: Pairs) -> Pairs | None:
        if self.train_transform is None:
            return None
        return replace(train, transforms=(self.train_transform, *train.transforms))


def resolution_of(sampling: Sampling, samples: int) -> list[int]:
    """Scattered points count as a grid of as many, with those of all samples if they differ."""
    if isinstance(points := sampling.points, tuple):
        return list(map(len, points))
    count, dim = points.shape[-1] * min(points.shape[0], samples), len(sampling.domain)
    return [round(count ** (1 / (sampling.dimension or dim)))] * dim


def present(*transforms: Callable | None) -> tuple[Callable, ...]:
    return tuple(transform for transform in transforms if transform is not None)

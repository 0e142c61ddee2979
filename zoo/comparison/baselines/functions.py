"""What an operator has to beat: constants, the nearest training pair, and a linear map."""

from abc import abstractmethod
from collections.abc import Iterator, Sized
from dataclasses import replace
from typing import cast

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset

from zoo.comparison.baselines.base import Baseline, register
from zoo.comparison.baselines.ridge import Ridge
from zoo.comparison.baselines.sites import Sites
from zoo.comparison.baselines.vectors import Linear
from zoo.data import batches
from zoo.data.batches import LoaderBatch
from zoo.data.functions.labelled import Labelled
from zoo.data.functions.samples import FunctionInputs
from zoo.data.functions.trajectories import Trajectories
from zoo.runtime.documents import Keywords
from zoo.tasks import OperatorRegression

_MOST_NUMBERS = 30_000_000
"""Of the pairs that are held."""


class OnFunctions(Baseline):
    """Stands in for the network of an operator's task, which standardises and rolls it out.

    It sees each function as its values at the points of one training sample.
    """

    increments = True
    """Whether it gives a trajectory's change, and not its next frame."""

    @abstractmethod
    def answer(self, x: FunctionInputs, like: Tensor) -> Tensor:
        """Return the standardised output, in the shape of `like`: `[n, channels, *queries]`."""

    def applies(self) -> bool:
        return isinstance(self.setup.task, OperatorRegression)

    def fit(self) -> None:
        # The network's own task may lay functions out as vectors or clouds.
        own = cast(OperatorRegression, self.setup.task)
        names = "input_mean", "input_std", "target_mean", "target_std"
        statistics: Keywords = {name: own.get_buffer(name).tolist() for name in names}
        self.task = OperatorRegression(
            nn.Identity(),
            **statistics,
            history=own.history,
            forcing_channels=own.forcing_channels,
            duration_channels=own.duration_channels,
            increments=self.increments,
        )

    def predict(self, batch: LoaderBatch) -> Tensor:
        device = batches.unpack(batch).targets.device
        batch = move_data_to_device(batch, torch.device("cpu"))
        targets = batches.unpack(batch).targets
        like = targets[:, 0] if self.task.history else targets
        return self.task.predict(batch, lambda x: self.answer(x, like).to(like)).to(device)


class FromPairs(OnFunctions):
    """Learns from pairs of vectors, whose distances are those of the functions in L2.

    A trajectory's pairs are its single steps. Of very many pairs it takes a subset.
    """

    @abstractmethod
    def learn(self, x: Tensor, y: Tensor) -> None:
        """Fit the training pairs, `[n, features]` and `[n, outputs]`."""

    @abstractmethod
    def map(self, x: Tensor) -> Tensor:
        """Return the outputs of inputs `[n, features]`."""

    def fit(self) -> None:
        super().fit()
        samples = self.task.twin_samples(self.setup.data.splits)
        x, y, weights = next(self._examples(samples, 1))
        self._inputs = Sites.of(x["values"], x.get("points"), x.get("weights"))
        self._outputs = Sites.of(y, x.get("queries"), weights)
        self.most = max(_MOST_NUMBERS // (x["values"].numel() + y.numel()), 16)
        self.learn(*self.pairs(samples, self.most))
        if self.most < len(cast(Sized, samples)):
            if not self.task.history:
                self.train_samples = self.most
            self.settings["pairs"] = self.most

    def pairs(self, samples: Dataset, most: int) -> tuple[Tensor, Tensor]:
        """Return the vectors of at most so many samples' inputs and targets."""
        name = FromPairs, self.task.increments
        return self.once(name, samples, most, lambda: self._pairs(samples, most))

    def _pairs(self, samples: Dataset, most: int) -> tuple[Tensor, Tensor]:
        pairs = [
            (self._vectors(x), self._outputs.read(y, x.get("queries"), weights))
            for x, y, weights in self._examples(samples, most)
        ]
        return torch.cat([x for x, _ in pairs]), torch.cat([y for _, y in pairs])

    def answer(self, x: FunctionInputs, like: Tensor) -> Tensor:
        return self._outputs.write(self.map(self._vectors(x)), x.get("queries"), like)

    def _vectors(self, x: FunctionInputs) -> Tensor:
        return self._inputs.read(x["values"], x.get("points"), x.get("weights"))

    def _examples(
        self, samples: Dataset, most: int
    ) -> Iterator[tuple[FunctionInputs, Tensor, Tensor]]:
        for batch in self.read(samples, most):
            x, y = self.task.twin_example(batch)
            yield cast(FunctionInputs, x), y.nan_to_num(), batches.unpack(batch).weights


@register
class ConstantFunction(FromPairs):
    """Each channel's mean over all training samples and points, which a task may not subtract."""

    label, increments = "constant", False

    def learn(self, x: Tensor, y: Tensor) -> None:
        roots = self._outputs.roots
        self.mean = torch.outer(y.mean(0).view(-1, len(roots)) @ roots, roots).flatten()

    def map(self, x: Tensor) -> Tensor:
        return self.mean.expand(len(x), -1)


@register
class LastFrame(OnFunctions):
    """A trajectory stays as it last was."""

    label = "last frame"

    def applies(self) -> bool:
        return super().applies() and bool(self.setup.task.history)

    def answer(self, x: FunctionInputs, like: Tensor) -> Tensor:
        return torch.zeros_like(like)


@register
class MeanFunction(ConstantFunction):
    """The mean of the training targets at each point."""

    label = "mean function"

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.mean = y.mean(0)


@register
class NearestNeighbour(FromPairs):
    """The target of the training input that is nearest in L2."""

    label = "nearest neighbour"

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y, self.squares = x, y, x.square().sum(1)

    def map(self, x: Tensor) -> Tensor:
        return self.y[(self.squares - 2 * x @ self.x.T).argmin(1)]


@register
class LinearOperator(FromPairs):
    """The affine map between functions that ridge regression finds."""

    label = "linear"

    def learn(self, x: Tensor, y: Tensor) -> None:
        held = self.setup.data.splits.val
        if isinstance(held, Trajectories):
            held = replace(held, rollout=1)
        self.ridge = Ridge(x, y, self.pairs(held, min(self.most, 256)) if held else None)
        self.settings["ridge"] = self.ridge.ridge

    def map(self, x: Tensor) -> Tensor:
        return self.ridge(x)


@register
class LinearFunctional(Linear):
    """Ridge or logistic regression on a function's values at one training sample's points."""

    def applies(self) -> bool:
        train = self.setup.data.splits.train
        if not (isinstance(train, Labelled) and isinstance(x := train[0][0], dict)):
            return False
        self._sites = Sites.of(x["values"], x["points"], x.get("weights"))
        return super().applies()

    def read(self, samples: Dataset, most: int) -> Iterator[LoaderBatch]:
        return map(self._as_vectors, super().read(samples, most))

    def predict(self, batch: LoaderBatch) -> Tensor:
        on_cpu = move_data_to_device(batch, torch.device("cpu"))
        return super().predict(self._as_vectors(on_cpu)).to(batches.unpack(batch).values.device)

    def _as_vectors(self, batch: LoaderBatch) -> LoaderBatch:
        x, y = batches.unpack(batch).inputs, batches.unpack(batch).targets
        values = self._sites.read(x["values"], x["points"], x.get("weights"))
        return values.unflatten(1, (x["values"].shape[1], -1)) / self._sites.roots, y

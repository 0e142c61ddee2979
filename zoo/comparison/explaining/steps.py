"""The steps from the twin through plain training to the recipe's network, for one seed."""

import copy
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import Dataset

from zoo.comparison.explaining.descent import descend
from zoo.comparison.explaining.examples import Examples
from zoo.comparison.explaining.scores import score
from zoo.comparison.explaining.tangent import TangentRidge
from zoo.comparison.options import OptionError
from zoo.comparison.predictions import save_predictions
from zoo.comparison.probe import Probe
from zoo.comparison.setups import Setup
from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.scale import Scale
from zoo.kernels.finite.jacobian import Function, Network
from zoo.kernels.finite.modes import Referenced, Replica, without_noise
from zoo.kernels.ieee import ieee_float32
from zoo.kernels.links import without_link
from zoo.report.results import Outcome
from zoo.runtime import atomic
from zoo.runtime.memory import require_memory
from zoo.runtime.seeding import kept_generators
from zoo.runtime.versions import Format
from zoo.saving.checkpoint import load_state, save_state

FORMAT = Format(1)

_log = logging.getLogger(__name__)


class Snapshots(Callback):
    """Keeps the weights after 1, 2, 4, ... steps, so that measuring them is not training's time."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._step = folder / "snapshots", 0

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: object) -> None:
        step = trainer.global_step
        if step.bit_count() == 1 and step > self._step and trainer.is_global_zero:
            save_state(task.model.state_dict(), self.folder / f"{step}.pt")
        self._step = step


class Explainer:
    """Everything that can refuse does so when it is made, before any training."""

    def __init__(self, setup: Setup, iterations: int, folder: Path) -> None:
        self.iterations, self.folder = iterations, folder
        self.device = setup.trainer(folder).strategy.root_device
        twin = setup.config.values.twin
        self.ridge, self.has_intercept = twin.ridge, twin.fit_intercept
        if not setup.data.splits.val:
            raise OptionError(
                "--explain chooses its ridges and tells convergence on validation samples, and "
                "there are none. Pass --data.val_fraction 0.1."
            )
        try:
            self.probe = Probe(setup)
            network = self._network(setup.task.model)
            self.probe.ntk(copy.deepcopy(setup.task.model).to(self.device), 2)
            train = self._examples(setup, setup.task.twin_samples(setup.data.splits), network)
            network.pushed(network.start, network.start)(train.inputs[0])
            held = min(iterations, len(train.y)) * train.y.nbytes
            require_memory(held, self.device, f"The NTK of {len(train.y):,} targets")
        except (ValueError, RuntimeError, MemoryError) as error:
            name = type(setup.task.model).__name__
            raise OptionError(f"--explain cannot take the NTK of this {name}. {error}") from error
        if not train.less_intercept(train.y).any():
            raise OptionError("--explain has nothing to fit: all training targets are the same")

    def explain(self, untrained: Setup, twin: Outcome, trained: Outcome, folder: Path) -> dict:
        """As an earlier process has left it, or else measured. `folder` is the network's."""
        seed = int(trained.row.seed)
        file, snapshots = self.folder / f"steps-seed-{seed}.json", Snapshots(folder).folder
        try:
            found = FORMAT.read(json.loads(file.read_bytes()), file)
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
            pass
        else:
            found["steps"][0] = _twins_step(untrained, twin)  # it may have been solved again
            return found
        with ieee_float32():
            found = self._measure(untrained, twin, trained, snapshots, seed)
        found = {"version": FORMAT.version, "seed": seed, **found}
        atomic.replace(file, json.dumps(found))
        shutil.rmtree(snapshots, ignore_errors=True)
        return found

    def _measure(
        self, setup: Setup, twin: Outcome, trained: Outcome, snapshots: Path, seed: int
    ) -> dict[str, Any]:
        task, data, probe = setup.task, setup.data, self.probe
        network, test = self._network(task.model), data.splits.tests["test"]
        train = self._examples(setup, task.twin_samples(data.splits), network)
        validation = self._examples(setup, data.splits.val, network)
        kernels = {0: self._ntk(network.model)}

        def scored(name: str, predictor: Function) -> dict[str, Any]:
            fitted, tested = (self._predict(setup, s, predictor) for s in (data.splits.train, test))
            save_predictions(tested, data, self.folder / f"predictions/{name}-seed-{seed}.npz")
            train = score(task, data, data.splits.train, fitted)["value"]
            return {"train": train, "test": score(task, data, test, tested)}

        def by_kernel(name: str, weights: Tensor, ntk: Tensor) -> tuple[TangentRidge, dict]:
            _log.info("Seed %d: solving the %s", seed, name.replace("-ntk", " NTK"))
            scale = Scale(ntk.diagonal().mean(), ntk.mean(), self.has_intercept).unit
            fit = TangentRidge(
                network, weights, train, validation, scale, self.ridge, self.iterations
            )
            facts = {"ridge": fit.ridge, "iterations": fit.iterations, "converged": fit.converged}
            facts["top_eigenvalue"] = fit.top_eigenvalue
            return fit, scored(name, fit.predictor(fit.solution)) | facts

        def watch(step: int, weights: Tensor) -> None:
            kernels[step] = self._ntk(network.module(weights))

        fit, initial = by_kernel("initial-ntk", network.start, kernels[0])
        _log.info("Seed %d: training plainly", seed)
        end = descend(network, fit, train, validation, self.iterations, watch)
        linear = self._predict(setup, test, fit.predictor(end.linear))
        plain = scored("plain-training", train.with_intercept(network.centred(end.weights))) | {
            **{"ridge": fit.ridge, "iterations": end.steps, "converged": end.converged},
            **{"learning_rate": end.learning_rate, "final_learning_rate": end.final_learning_rate},
            "linear_test": score(task, data, test, linear)["value"],
        }
        del fit  # its basis, before the next is made
        after = by_kernel("trained-ntk", end.weights, kernels[end.steps])[1]

        model, recipes = copy.deepcopy(task.model).to(self.device), {0: kernels[0]}
        for file in snapshots.glob("*.pt"):
            model.load_state_dict(load_state(file))
            recipes[int(file.stem)] = probe.ntk(model)
        model.load_state_dict(trained.task.model.state_dict())
        recipes[int(trained.row.details["steps"])] = probe.ntk(model)
        return {
            "steps": [_twins_step(setup, twin), initial, plain, after, step_of(setup, trained)],
            "drift": [
                {"training": name, "step": step, **probe.movement(ntks[step], kernels[0])}
                for name, ntks in (("plain", kernels), ("recipe", recipes))
                for step in sorted(ntks)
            ],
        }

    def _network(self, model: nn.Module) -> Network:
        """Return a copy as the twin's are: with one batch's statistics, and no dropout or link."""
        x = move_data_to_device(self.probe.x, self.device)
        with kept_generators(0, self.device), torch.no_grad():
            model = without_link(without_noise(copy.deepcopy(model).to(self.device)), x)
            replica = Replica(model, x)
            outputs = (batches.call(model, replica.example) for _ in range(2))
            is_plain = not replica.takes_statistics and torch.equal(*outputs)
        return Network(model if is_plain else Referenced(replica, x))  # which is slower

    def _ntk(self, model: nn.Module) -> Tensor:
        return self.probe.ntk(model.replica.model if isinstance(model, Referenced) else model)

    def _examples(self, setup: Setup, samples: Dataset, network: Network) -> Examples:
        examples = map(setup.task.twin_example, setup.data.loader(samples))
        return Examples(
            move_data_to_device(list(examples), self.device),
            network.start.dtype,
            self.has_intercept,
        )

    @torch.no_grad()
    def _predict(self, setup: Setup, samples: Dataset, predictor: Function) -> list[Tensor]:
        """In the data's own units. The task stays on the CPU."""

        def model(x: Inputs) -> Tensor:
            return predictor(move_data_to_device(x, self.device)).cpu()

        return [setup.task.predict(batch, model) for batch in setup.data.rank_loader(samples, 0, 1)]


def step_of(setup: Setup, outcome: Outcome) -> dict[str, Any]:
    """Return the scores of a predictor that has been fitted and tested already."""
    scores = score(setup.task, setup.data, setup.data.splits.tests["test"], outcome.predictions)
    return {"train": outcome.row.scores["train"], "test": scores}


def _twins_step(setup: Setup, twin: Outcome) -> dict[str, Any]:
    return step_of(setup, twin) | {"ridge": twin.row.details["ridge"]}

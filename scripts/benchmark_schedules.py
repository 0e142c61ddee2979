"""The error that operator recipes reach on schedules of several lengths, and what each costs.

    python scripts/benchmark_schedules.py darcy-85/operator darcy-85/fno --epochs 5 10 20 --seeds 3
    python scripts/benchmark_schedules.py navier-stokes/stepper navier-stokes/fno --seconds 30
    python scripts/benchmark_schedules.py burgers-1024/fno --seconds 15 --tune \\
        --settings "{model.width: 32}" "{model.width: 64, data.batch_size: 8}"

Each schedule trains from scratch on one thread, in a bare loop over the recipe's model, loss and
AdamW settings. Its cost is CPU time. On a GPU, that is the number of steps times a step's time on
the CPU. A stepper is also rolled out for ten times the frames that it is scored on.
"""

import argparse
import gc
import itertools
import math
import statistics
import time
from functools import partial

import torch
import yaml
from torch import Tensor

import zoo
from zoo.data.batches import map_tensors
from zoo.recipes import load_recipe

WARMUP = 0.05


class Run:
    """A recipe's training, with all of its samples on the device."""

    def __init__(self, name: str, seed: int, device: str, **overrides: object) -> None:
        self.task, self.data = zoo.from_recipe(name, seed_everything=seed, **overrides)
        self.device, train = torch.device(device), self.data.splits.train
        self.task.to(device)
        self.x, self.y, self.weights = self.moved(train.__getitems__(range(len(train))))
        self.x["queries"], self.windows = self.x["points"], 1
        if history := self.task.history:
            past = self.x["values"].unflatten(1, (history, -1))
            self.y = torch.cat([past, self.y], 1)
            self.frames = torch.arange(history + self.data.rollout, device=device)
            self.windows = self.y.shape[1] - len(self.frames) + 1
        settings = load_recipe(name).overridden(overrides).config["task"]["optimizer"]
        options = dict(settings["init_args"])
        self.lr, options["lr"] = options["lr"], torch.tensor(0.0, device=device)
        options["capturable"] = self.device.type == "cuda"
        self.optimizer = torch.optim.AdamW(self.task.parameters(), **options)
        self.steps_an_epoch = len(train) * self.windows // self.data.batch_size
        self.indices = torch.arange(self.data.batch_size, device=device) % len(train)
        self.batches: list[Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def moved(self, batch: tuple) -> tuple:
        return map_tensors(partial(Tensor.to, device=self.device), batch)

    def descend(self) -> None:
        samples, starts = self.indices // self.windows, self.indices % self.windows
        if history := self.task.history:
            frames = self.y[samples[:, None], starts[:, None] + self.frames]
            values, y = frames[:, :history].flatten(1, 2), frames[:, history:]
        else:
            values, y = self.x["values"][samples], self.y[samples]
        batch = self.x | {"values": values}, y, self.weights
        self.optimizer.zero_grad()
        self.task.loss_of(self.task.predict(batch), batch).backward()
        self.optimizer.step()

    def capture(self, stream: torch.cuda.Stream) -> None:
        """Make a step one launch. Those before it have the rate 0, and change no weight."""
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.descend()
            self.descend()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.descend()

    def step(self, done: float) -> None:
        """Take the step that ends at this share of the schedule: a warm-up, and then a cosine."""
        if not self.batches:
            order = torch.randperm(len(self.y) * self.windows, device=self.device)
            self.batches = list(order.split(len(self.indices))[: self.steps_an_epoch])
        self.indices.copy_(self.batches.pop())
        falling = (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2
        self.optimizer.param_groups[0]["lr"].fill_(
            self.lr * (done / WARMUP if done < WARMUP else falling)
        )
        if self.graph:
            self.graph.replay()
        else:
            self.descend()

    def train(self, epochs: float = 0, seconds: float = 0) -> tuple[int, float]:
        """Follow a schedule of so many epochs or CPU seconds. Return its steps and CPU seconds."""
        if self.device.type == "cuda":
            self.capture(torch.cuda.Stream())
        start, steps, done = time.process_time(), 0, 0.0
        while done < 1:
            steps += 1
            if epochs:
                done = steps / round(epochs * self.steps_an_epoch)
            else:
                done = min((time.process_time() - start) / seconds, 1)
            self.step(done)
        return steps, time.process_time() - start

    @torch.no_grad()
    def scores(self, split: str) -> dict[str, float]:
        splits, scores = self.data.splits, {}
        for name, samples in ({"val": splits.val} if split == "val" else splits.tests).items():
            batches = map(self.moved, self.data.loader(samples))
            errors = [self.task.errors(self.task.predict(batch), batch)[0] for batch in batches]
            scores[name] = float(torch.cat(errors).mean())
        if self.task.history:
            x, y, _ = self.moved(samples.__getitems__(range(min(20, len(samples)))))
            long = self.task.rollout(x["values"], 10 * y.shape[1], x["points"])
            scores["largest value, over the truth's"] = float(long.abs().max() / y.abs().max())
        return scores


def seconds_a_step(name: str, settings: dict) -> float:
    run = Run(name, 0, "cpu", **settings | {"data.train_samples": 32, "data.test_samples": 1})
    times = []
    for _ in range(9):
        start = time.process_time()
        run.step(0)
        times.append(time.process_time() - start)
    return statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--epochs", type=float, nargs="*", default=[])
    parser.add_argument("--seconds", type=float, nargs="*", default=[], help="on the CPU")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--settings", type=yaml.safe_load, nargs="*", default=[{}], help="to try")
    parser.add_argument("--tune", action="store_true", help="score 100 more training samples")
    parser.add_argument("--samples", type=int, default=1000, help="to train on")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() and not arguments.seconds else "cpu"
    count = arguments.samples + (held := 100 * arguments.tune)
    data = {"data.train_samples": count, "data.val_fraction": held / count}
    lengths = [{unit: n} for unit in ("epochs", "seconds") for n in getattr(arguments, unit)]
    # The recipes take turns, so that a change in the machine's load meets all alike.
    for length, seed, name, settings in itertools.product(
        lengths, range(arguments.seeds), arguments.recipes, arguments.settings
    ):
        run = Run(name, seed, device, **data | settings)
        steps, seconds = run.train(**length)
        if device == "cuda":
            seconds = steps * seconds_a_step(name, settings)
        scores = run.scores("val" if arguments.tune else "test")
        found = ", ".join(f"{key} {value:.4g}" for key, value in scores.items())
        cost = f"{steps / run.steps_an_epoch:.3g} epochs in {seconds:,.0f} s"
        print(f"{name} {settings or ''} seed {seed}, {cost}: {found}", flush=True)
        del run
        gc.collect()  # before the next reads the data, which reference cycles keep alive


if __name__ == "__main__":
    main()

"""Steps a second of `zoo fit`, against a bare PyTorch loop, in one run on one thread.

Both train a recipe's model on its data, with its loss, optimiser, precision and clipping, and
without validation. Only `zoo fit` seeds each batch, keeps metrics, logs, draws its bar and saves
checkpoints. They take turns, so that both meet the same load on the machine. Time is CPU time from
the third step on, and includes the ends of epochs.
"""

import argparse
import contextlib
import copy
import io
import json
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from zoo import cli
from zoo.recipes import load_recipe, shipped_recipes

TURN_SECONDS, WARMING_STEPS, LEAST_STEPS = 0.1, 2, 8


def bare_loop(trainer: Trainer, task: Any, data: Any) -> Iterator[None]:
    loader = data.loader(data.splits.augmented or data.splits.train, shuffle=True)
    optimizer = task.optimizer([weight for weight in task.parameters() if weight.requires_grad])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    clip, is_mixed = trainer.gradient_clip_val, trainer.precision == "bf16-mixed"
    while True:
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu") if is_mixed else contextlib.nullcontext():
                loss = task.loss_of(task.predict(batch), batch)
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(task.parameters(), clip)
            optimizer.step()
            schedule.step()
            yield


class Turns(Callback):
    """`zoo fit` builds it by name, so it talks to the script through its class."""

    most_seconds: float
    result: str

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self.bare = bare_loop(trainer, copy.deepcopy(task), trainer.datamodule)
        self.steps, self.done, self.bare_seconds, self.turn_ends = 0, 0, 0.0, 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.steps += 1
        if self.steps <= WARMING_STEPS:
            self.catch_up()
            self.start, self.bare_seconds = time.process_time(), 0.0
        elif time.perf_counter() > self.turn_ends:
            self.catch_up()
            if self.bare_seconds > self.most_seconds and self.steps >= WARMING_STEPS + LEAST_STEPS:
                trainer.should_stop = True

    def catch_up(self) -> None:
        start = time.thread_time()  # a thread that draws the bar is charged to `zoo fit`
        for _ in range(self.steps - self.done):
            next(self.bare)
        self.done, self.bare_seconds = self.steps, self.bare_seconds + time.thread_time() - start
        self.turn_ends = time.perf_counter() + TURN_SECONDS

    def on_train_end(self, *_: Any) -> None:
        self.catch_up()
        steps, bare = self.steps - WARMING_STEPS, self.bare_seconds
        ours = time.process_time() - self.start - bare
        Turns.result = (
            f"{steps} | {1e3 * bare / steps:.1f} | {1e3 * ours / steps:.1f} | {bare / ours:.0%}"
        )


def race(recipe: str) -> str:
    options = {
        "data.val_fraction": 0,
        "data.num_workers": 0,  # their time would not be counted
        "trainer.limit_val_batches": 0,
        "trainer.accelerator": "cpu",
        "trainer.callbacks": json.dumps([{"class_path": f"{__name__}.Turns"}]),
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        has_failed = cli.main(["fit", recipe, f"--out={out}", *flags])
    return "not run" if has_failed else Turns.result


def trains_on_a_cpu(recipe: str) -> bool:
    predictors = load_recipe(recipe).config.get("predictors", ["network"])
    return "network" in predictors and not recipe.endswith("-gpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="by default all that train a network on a CPU")
    parser.add_argument("--seconds", type=float, default=2, help="of the bare loop, for each")
    arguments = parser.parse_args()
    Turns.most_seconds = arguments.seconds
    torch.set_num_threads(1)
    os.environ["FORCE_COLOR"] = "1"  # the bar is drawn as on a terminal, though into a string
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print("| recipe | steps | bare step, ms | zoo fit's, ms | speed |\n|---|---|---|---|---|")
    for recipe in arguments.recipes or filter(trains_on_a_cpu, shipped_recipes()):
        print(f"| `{recipe}` | {race(recipe)} |", flush=True)


if __name__ == "__main__":
    main()

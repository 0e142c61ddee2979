"""CPU time and peak memory of reading delimited text and predicting on it, beside pandas'.

python scripts/benchmark_text.py --rows 300_000
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch_geometric  # noqa: F401  (its import is start-up)

import zoo
from datamodules import Table, read_points
from zoo.models import MLP
from zoo.serving.predicting import write_predictions
from zoo.tasks.task import TASKS
from zoo.training.linking import link

KINDS = "numeric", "full-digits", "mixed", "integers", "labels", "cloud"


def generate(kind: str, rows: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    if kind == "cloud":
        points = np.c_[rng.uniform(-50, 50, (rows, 3)), rng.integers(256, size=(rows, 3))]
        np.savetxt(path, points, "%.4f %.4f %.4f %d %d %d")
        return
    frame = pd.DataFrame(rng.normal(size=(rows, 10))).add_prefix("column_")
    if kind != "full-digits":
        frame = frame.round(4)
    names = np.array([f"label{at}" for at in range(100)])
    if kind == "mixed":  # 4 measurements, 2 counts, 3 columns of labels, and classes
        for at, levels in enumerate([50, 1000], start=4):
            frame[f"column_{at}"] = rng.integers(levels, size=rows)
        for at, levels in enumerate([2, 5, 20, 3], start=6):
            frame[f"column_{at}"] = rng.choice(names[:levels], rows)
    if kind == "integers":  # of one digit, which pandas reads fastest
        frame = pd.DataFrame(rng.integers(10, size=(rows, 10))).add_prefix("column_")
    if kind == "labels":  # 20 columns of 100 labels, in 4 MB at the default size
        frame = pd.DataFrame(rng.choice(names, (rows // 12, 20))).add_prefix("column_")
        frame["target"] = rng.normal(size=len(frame)).round(4)
    frame.to_csv(path, index=False)


def in_a_child(function: Callable, *arguments: Any) -> Any:
    """Memory that an earlier step has freed would hide the peak of a later one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(function: Callable) -> float:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    function()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def seconds(repeats: int, *functions: Callable) -> list[float]:
    """The least CPU time of each, taking turns."""

    def timed(function: Callable) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    return np.min([list(map(timed, functions)) for _ in range(repeats)], axis=0).tolist()


def split(path: Path) -> None:
    _ = Table(path).splits


def predicting_seconds(path: Path, repeats: int) -> list[float]:
    """Of `zoo predict`, and of pandas' reading and writing with the model between them."""
    data = Table(path)
    network = link(MLP, {"width": 64}, data)
    task = TASKS[data.description.task](network, **data.description.task_arguments)
    zoo.save(task, path.with_suffix(".safetensors"), data)
    model = zoo.load(path.with_suffix(".safetensors"))
    x = torch.randn(1024, data.description.sizes["in_features"])

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=path.parent) as out:
            assert not write_predictions(model, [path], Path(out)).failures

    def plain() -> None:
        frame = pd.read_csv(path)
        batches = [(x[: len(frame) - start],) for start in range(0, len(frame), len(x))]
        outputs = torch.cat([model.outputs(batch).mean for batch in batches]).numpy()
        frame.join(pd.DataFrame(outputs)).to_csv(path.with_stem("plain"), index=False)

    return seconds(repeats, ours, plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--no-predict", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| file | MB | reading, s | pandas, s | ratio | peak, MB | pandas, MB | predicting |")
    print("|---" * 8 + "|")
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.csv")
            in_a_child(generate, kind, arguments.rows, path)
            pair = partial(split, path), partial(pd.read_csv, path)
            if kind == "cloud":
                pair = partial(read_points, path), partial(pd.read_csv, path, sep=" ", header=None)
            ours, plain = in_a_child(seconds, arguments.repeats, *pair)
            cells = [kind, f"{path.stat().st_size / 1e6:.0f}", f"{ours:.2f}", f"{plain:.2f}"]
            cells += [
                f"{ours / plain:.1f}",
                *(f"{in_a_child(peak_megabytes, f):.0f}" for f in pair),
            ]
            if kind != "cloud" and not arguments.no_predict:
                ours, plain = in_a_child(predicting_seconds, path, arguments.repeats)
                cells.append(f"{ours:.2f} s / {plain:.2f} s = {ours / plain:.1f}")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""Stores small files of every format, for all later releases to open.

Run it once for a release, with that release installed: python -m tests.stored.write NAME
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image
from pytorch_lightning import Trainer

import datamodules
import zoo
from tests.stored import examples
from tests.training.mishaps import zoo as command
from zoo.comparison.predictors.twin import Twin
from zoo.data.points import cache
from zoo.tasks.task import Task

RECIPE = """\
version: 1
description: A user's own recipe
model: {class_path: MLP, width: 4, depth: 1}
data: {class_path: Table, path: data/prices.csv}
task:
  optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01}}
trainer: {max_epochs: 1}
twin: {max_train_samples: 10, network: {trainer.max_epochs: 2}}
"""


def write_data():
    """With copies, a counting column, a constant one and an offset, which defaults may treat."""
    rng = np.random.default_rng(0)
    for folder in ("clouds/ball", "clouds/rod", "scans"):
        Path("data", folder).mkdir(parents=True)
    size, kind = rng.uniform(1, 9, 40).round(2), rng.choice(["a", "b"], 40)
    table = pd.DataFrame({"case": rng.integers(1, 4, 40).cumsum(), "size": size, "kind": kind})
    table.assign(lot=7.0, grade=np.digitize(size, [4, 8]).choose(["low", "mid", "top"])).to_csv(
        "data/classes.csv", index=False
    )
    prices = table.drop(columns="case").assign(price=(100 + 20 * np.sin(size / 2)).round(1))
    pd.concat([prices, prices[:6]]).to_csv("data/prices.csv", index=False)
    a = rng.normal(size=(20, 8)).astype("float32")
    np.savez("data/pairs.npz", a=a, u=300 + a.cumsum(1))
    for number in range(6):
        for name, stretch in {"ball": 1, "rod": 5}.items():
            cloud = rng.normal(size=(24, 3)) * [1, 1, stretch]
            np.save(f"data/clouds/{name}/{number}.npy", cloud.astype("float32"))
    for number in range(4):
        pos = rng.uniform(0, 5, (30, 3))
        labels = np.digitize(pos[:, 2], [2.5, 4 if number < 2 else 5])
        rows = np.column_stack([pos, rng.integers(256, size=30), labels])
        np.savetxt(f"data/scans/{number}.txt", rows, "%.4g", header="x y z intensity label")
    Image.fromarray(rng.integers(256, size=(8, 8), dtype="uint8")).save("data/image.png")
    np.save("data/vectors.npy", rng.normal(size=(20, 3)).astype("float32"))
    np.save("data/images.npy", rng.normal(size=(20, 1, 8, 8)).astype("float32"))
    Path("recipe.yaml").write_text(RECIPE)


def stop(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def write_runs(expected):
    for name, words in examples.FITS.items():
        assert command(f"fit {words} --out scratch/{name}") == 0
        assert command(f"test scratch/{name} --out scratch/{name}-test") == 0
        expected[f"weights of {name}"] = examples.weights_of(f"scratch/{name}/final.ckpt")
        expected[f"score of {name}"] = examples.score_in(f"scratch/{name}-test")
        zoo.load(f"scratch/{name}").save(f"models/{name}.safetensors")
        with mock.patch.object(
            Task, "on_before_optimizer_step", lambda task, _: task.current_epoch == 1 and stop()
        ):
            assert command(f"fit {words} --out runs/{name}") == 143
    shutil.copy("scratch/table/final.ckpt", "models/table.ckpt")
    assert command(f"compare {examples.COMPARISON} --out runs/finished") == 0
    with mock.patch.object(Twin, "fit", stop):
        assert command(f"compare {examples.COMPARISON} --out runs/stopped") == 143


def write_models():
    def fitted(module, data, name):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        Trainer(max_epochs=1, **quiet).fit(module, data)
        zoo.save(module, f"models/{name}.safetensors")

    task, data = zoo.from_recipe("digits/convnet", model={"width": 4, "depth": 2})
    data = data.capped(max_train_samples=30, max_test_samples=5)
    fitted(zoo.tasks.KernelBaseline(task, "nngp", assume_wide=True), data, "images-nngp")
    fitted(task, data, "images")
    machine = {"class_path": "BasisAfterFunctional", "width": 16, "modes": 3}
    task, data = zoo.from_recipe("pairs/operator", model=machine, data={"path": "data/pairs.npz"})
    fitted(zoo.tasks.KernelBaseline(task), data, "pairs-ntk")
    x = examples.vectors()
    data = datamodules.Tensors((x, y := 5 + x[:, 0].sin()))
    task = zoo.tasks.Regression(zoo.models.MLP(3, 1, 4), **data.description.task_arguments)
    fitted(task, data, "tensors")
    for name in examples.REGRESSORS:
        model = examples.own_network() if name == "own" else zoo.models.MLP(3, 1)
        regressor = zoo.KernelRegressor(zoo.infinite_width(model), name.replace("own", "ntk"))
        zoo.save(regressor.fit(x, y), f"models/regressor-{name}.safetensors")


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    write_data()
    expected, keys = {}, []
    with mock.patch.object(cache, "json", mock.Mock(dumps=lambda key: keep(keys, key))):
        write_runs(expected)
    write_models()
    for file, raw in examples.RAW_INPUTS.items():
        expected[file] = examples.numbers_of(zoo.load(file).predict(raw))
    for name in examples.REGRESSORS:
        expected[f"regressor {name}"] = examples.regressed(name)
    for name, (kernel, x) in examples.stored_kernels().items():
        expected[f"grams {name}"] = np.stack(
            zoo.GramStore(f"grams/{name}", block=16).compute(kernel, x)
        )
    zoo.load("models/table.safetensors").export("models/table.onnx")
    assert command("predict models/pairs.safetensors data/pairs.npz --out predictions") == 0
    np.savez_compressed("expected.npz", **expected)
    Path("cache/keys.json").write_text(json.dumps(dict(keys), indent=1) + "\n")
    shutil.rmtree("scratch")
    for file in Path().rglob(".lock"):
        file.unlink()


def keep(keys, key):
    """A cache's name depends on where its files lie, so a test has to derive it again."""
    text, (stamps, settings) = json.dumps(key), key
    name = f"v{cache.VERSION}-{cache.hashlib.sha256(text.encode()).hexdigest()[:32]}"
    files = [os.path.relpath(path) for path, *_ in stamps]
    keys.append((name, {"files": files, "settings": settings}))
    return text


if __name__ == "__main__":
    write(Path(__file__).resolve().with_name(sys.argv[1]))

"""Each command and public function beside the plain way, on an input and on ten times as much.

    python scripts/benchmark_interfaces.py
    python scripts/benchmark_interfaces.py --only predict_jpegs save --profile

The plain way is what a user would write in torch, pandas or scikit-learn, without any check of the
input. Time is CPU time on one thread, the least of a few turns. Memory is the peak above what was
held before. Only the cold starts include imports. It needs Linux.
"""

import argparse
import contextlib
import copy
import cProfile
import ctypes
import gc
import io
import itertools
import json
import logging
import math
import multiprocessing
import os
import pstats
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import yaml
from matplotlib.figure import Figure
from measure_memory import status
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from scipy.spatial import cKDTree
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vjp, vmap
from torch.nn import functional as F
from torch_geometric.data import Batch, Data

import datamodules
import zoo
from zoo import cli
from zoo.recipes import shipped_recipes

Call = Callable[[], Any]
Pair = tuple[Call, Call]
"""Our way and the plain one. If both give a tensor, the two must agree."""


class Case(NamedTuple):
    prepare: Callable[[int], Pair]
    size: int
    unit: str


CASES: dict[str, Case] = {}
COLUMNS, MOST_TURNS = 12, 5
WARM_SECONDS, COLD_SECONDS = 1, 9
"""No further turn begins after so much CPU time."""
RECIPE = """
model: {class_path: MLP, width: 96}
data: {class_path: Table, path: table.csv, batch_size: 64}
trainer: {max_epochs: 5}
"""


def case(size: int, unit: str) -> Callable[[Callable[[int], Pair]], None]:
    """Enter a function that prepares both calls for an input of so many units."""
    return lambda prepare: CASES.update({prepare.__name__: Case(prepare, size, unit)})


# Inputs, and the plain ways that several cases share


def samples(count: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(count, COLUMNS)
    return x, (x[:, :1] * x[:, 1:2]).tanh() + 0.1 * torch.randn(count, 1)


def write_table(rows: int) -> None:
    table = pd.DataFrame(torch.cat(samples(rows), 1).numpy()).add_prefix("column")
    table.to_csv("table.csv", index=False, float_format="%.5f")
    Path("recipe.yaml").write_text(RECIPE)


def write_images(count: int, size: tuple[int, int], suffix: str) -> list[Path]:
    Path("images").mkdir()
    coarse = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    files = [Path(f"images/{number}{suffix}") for number in range(count)]
    Image.fromarray(coarse).resize(size).save(files[0])
    return [files[0], *(shutil.copy(files[0], file) for file in files[1:])]


def command(line: str) -> Call:
    """Run `zoo` in this process. Each call fills in {} with another folder."""
    numbers = itertools.count()

    def run() -> None:
        if cli.main(line.format(f"out{next(numbers)}").split()):
            raise RuntimeError(f"zoo {line} has failed")

    return run


def process(code: str) -> Call:
    """Run a new interpreter, whose last word is its peak memory."""
    peak = "next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1]"
    line = [sys.executable, "-c", f"import sys; {code}; print({peak}, file=sys.stderr)"]
    return lambda: subprocess.run(line, check=True, capture_output=True)


def cold(line: str) -> Call:
    return process(f"from zoo.cli import main; assert not main({line.split()})")


def mlp(width: int = 96) -> nn.Module:
    hidden = nn.Linear(COLUMNS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def twin() -> Any:
    return zoo.infinite_width(mlp(), "ntk", w_std=2**0.5, b_std=0.0, progress=False)


def plain_kernels(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """The NNGP and the NTK of `twin`, by the arc-cosine formulas."""
    x1, x2 = (x.double() * (2 / COLUMNS) ** 0.5 for x in (x1, x2))
    norms = x1.norm(dim=1)[:, None] * x2.norm(dim=1)
    nngp = ntk = x1 @ x2.T
    for _ in range(2):
        cosine = (nngp / norms).clamp(-1, 1)
        share = 1 - cosine.acos() / math.pi
        nngp = norms * ((1 - cosine**2).sqrt() / math.pi + share * cosine)
        ntk = nngp + share * ntk
    return nngp, ntk


def plain_ridge(gram: Tensor, y: Tensor) -> Tensor:
    """The coefficients at the ridge with the least leave-one-out error."""
    values, vectors = torch.linalg.eigh(gram)
    inverses = 1 / (values + values.mean() * torch.logspace(-6, 1, 15)[:, None])
    solutions = vectors @ (inverses[..., None] * (vectors.T @ y.double()))
    errors = solutions / (inverses @ vectors.square().T)[..., None]
    return solutions[errors.square().sum((1, 2)).argmin()]


def plain_splits() -> list[tuple[Tensor, Tensor]]:
    """The table's training, validation and test rows, in standard units."""
    values = torch.tensor(pd.read_csv("table.csv").to_numpy("float32"))
    values = ((values - values.mean(0)) / values.std(0))[torch.randperm(len(values))]
    parts = values.tensor_split([int(0.72 * len(values)), int(0.8 * len(values))])
    return [(part[:, :-1], part[:, -1:]) for part in parts]


def plain_fit() -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    (x, y), val, _ = splits = plain_splits()
    optimizer, log = torch.optim.AdamW((model := mlp()).parameters()), []
    for _ in range(5):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        log.append(F.mse_loss(model(val[0]), val[1]).item())
    pd.Series(log).to_csv("log.csv")
    torch.save([model.state_dict(), optimizer.state_dict()], "plain.pt")
    return model, splits


def plain_page(table: pd.DataFrame) -> None:
    table.to_html("plain.html")
    table.to_csv("plain.csv")
    table.select_dtypes("number").iloc[:, :2].plot(ax=(figure := Figure()).subplots())
    for suffix in "png", "pdf":
        figure.savefig(f"plain.{suffix}")


def plain_results() -> pd.DataFrame:
    rows = []
    for run in Path("study").glob("*/results.json"):
        config = yaml.safe_load(next(run.parent.rglob("config.yaml")).read_text())
        rows.append({"config": config, "results": json.loads(run.read_text())})
    return pd.json_normalize(rows)


def study(runs: int) -> Call:
    write_table(400)
    widths = ",".join(str(96 + run) for run in range(runs))
    return command(
        f"compare recipe.yaml --predictors [network] --vary model.width={widths} --out {{}}"
    )


def finished_study(runs: int) -> None:
    study(runs)()
    Path("out0").rename("study")


def outputs_of(model: nn.Module) -> tuple[Callable[..., Tensor], dict[str, Tensor]]:
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return lambda weights, x: functional_call(model, weights, x), weights


def plain_ntk(function: Callable[..., Tensor], weights: dict[str, Tensor], x: Tensor) -> Tensor:
    gradients = vmap(grad(lambda *given: function(*given).sum()), (None, 0))(weights, x)
    return sum(rows @ rows.T for rows in (g.flatten(1) for g in gradients.values()))


# Cold starts. The plain way only imports the library that the work needs.


@case(1, "images")
def cold_predict(n: int) -> Pair:
    write_images(n, (500, 375), ".jpg")
    return cold("predict cifar10/convnet images"), process("import torch")


@case(400, "rows")
def cold_fit(n: int) -> Pair:
    write_table(n)
    return cold("fit recipe.yaml"), process("import pytorch_lightning")


# Commands


def predict_images(files: list[Path]) -> Pair:
    network = zoo.create_model("cifar10/convnet", pretrained=True)

    @torch.no_grad()
    def plain() -> None:
        images = np.stack([Image.open(file).convert("RGB").resize((32, 32)) for file in files])
        x = torch.tensor(images).permute(0, 3, 1, 2) / 64 - 2
        pd.DataFrame(torch.cat([network(part).softmax(1) for part in x.split(128)])).to_csv("p.csv")

    return command("predict cifar10/convnet images --no-picture --out {}"), plain


@case(100, "images")
def predict_pngs(n: int) -> Pair:
    return predict_images(write_images(n, (96, 72), ".png"))


@case(2, "photos")
def predict_jpegs(n: int) -> Pair:
    return predict_images(write_images(n, (4000, 3000), ".jpg"))


@case(8000, "rows")
def predict_table(n: int) -> Pair:
    write_table(400)
    command("fit recipe.yaml --out run")()
    write_table(n)

    @torch.no_grad()
    def plain() -> None:
        table = pd.read_csv("table.csv")
        table["predicted"] = mlp()(torch.tensor(table.iloc[:, :-1].to_numpy("float32")))
        table.to_csv("plain.csv")

    return command("predict run table.csv --out {}"), plain


@case(60, "fields")
def predict_functions(n: int) -> Pair:
    np.savez("fields.npz", x=np.random.default_rng(0).random((n, 48, 48)) > 0.5)
    network = zoo.create_model("darcy/operator", pretrained=True)

    @torch.no_grad()
    def plain() -> None:
        x = torch.tensor(np.load("fields.npz")["x"])[:, None] * 2.0 - 1
        np.savez("plain.npz", torch.cat([network(part) for part in x.split(32)]))

    return command("predict darcy/operator fields.npz --no-picture --out {}"), plain


@case(6, "shapes")
def predict_shapes(n: int) -> Pair:
    Path("shapes").mkdir()
    for number in range(n):
        np.save(f"shapes/{number}.npy", F.normalize(torch.randn(1024, 3)))
    network = zoo.create_model("modelnet10/pccn", pretrained=True)

    @torch.no_grad()
    def plain() -> None:
        clouds = [Data(pos=torch.tensor(np.load(file))) for file in Path("shapes").iterdir()]
        outputs = network(Batch.from_data_list(list(map(network.transform, clouds))))
        pd.DataFrame(outputs.softmax(1)).to_csv("plain.csv")

    return command("predict modelnet10/pccn shapes --no-picture --out {}"), plain


@case(9000, "points")
def predict_scan(n: int) -> Pair:
    side = n**0.5 / 10
    scan = torch.rand(n, 4) * torch.tensor([side, side, 0.1, 1]) - torch.tensor([0, 0, 1.7, 0])
    scan.numpy().tofile("scan.bin")
    network = zoo.create_model("kitti/pccn-segmentation", pretrained=True)

    @torch.no_grad()
    def plain() -> None:
        points = torch.tensor(np.fromfile("scan.bin", "float32")).view(-1, 4)
        cloud = network.transform(Data(pos=points[:, :3], x=points[:, 1:]))
        network(Batch.from_data_list([cloud])).softmax(1).argmax(1).numpy().tofile("plain.label")

    return command("predict kitti/pccn-segmentation scan.bin --no-picture --out {}"), plain


@case(4000, "rows")
def fit(n: int) -> Pair:
    write_table(n)
    return command("fit recipe.yaml --out {}"), plain_fit


def scoring(stage: str, rows: int) -> Pair:
    write_table(rows)
    command("fit recipe.yaml --trainer.max_steps 1 --out run")()
    torch.save(mlp().state_dict(), "plain.pt")

    @torch.no_grad()
    def plain() -> None:
        (model := mlp()).load_state_dict(torch.load("plain.pt"))
        x, y = plain_splits()[1 + (stage == "test")]
        print(F.mse_loss(torch.cat([model(part) for part in x.split(64)]), y).sqrt())

    return command(f"{stage} run --out {{}}"), plain


@case(8000, "rows")
def validate(n: int) -> Pair:
    return scoring("validate", n)


@case(8000, "rows")
def test(n: int) -> Pair:
    return scoring("test", n)


@case(300, "rows")
def compare(n: int) -> Pair:
    write_table(n)

    def plain() -> None:
        model, ((x, y), _, (x_test, y_test)) = plain_fit()
        predictions = {"truth": y_test, "network": model(x_test).detach()}
        grams = zip(plain_kernels(x, x), plain_kernels(x_test, x), strict=True)
        for kind, (gram, cross) in zip(("nngp", "ntk"), grams, strict=True):
            predictions[kind] = cross @ plain_ridge(gram, y)
        plain_page(pd.DataFrame({name: p[:, 0] for name, p in predictions.items()}))

    return command("compare recipe.yaml --predictors [network,ntk,nngp] --out {}"), plain


@case(2, "runs")
def vary(n: int) -> Pair:
    def plain() -> None:
        runs = (plain_fit() for _ in range(n))
        plain_page(pd.DataFrame([F.mse_loss(f(s[2][0]), s[2][1]).item() for f, s in runs]))

    return study(n), plain


@case(2, "runs")
def report(n: int) -> Pair:
    finished_study(n)
    return command("report study --out {}"), lambda: plain_page(plain_results())


@case(300, "units")
def export(n: int) -> Pair:
    zoo.save(model := zoo.models.MLP(COLUMNS, 1, n, depth=1), "model.safetensors")
    x, sizes = samples(3)[:1], ({0: torch.export.Dim("samples")},)

    def plain() -> None:
        torch.export.save(torch.export.export(model, x, dynamic_shapes=sizes), "plain.pt2")

    return command("export model.safetensors --out model.pt2"), plain


@case(0, "")
def listing(_: int) -> Pair:
    files = shipped_recipes().values()
    return command("list"), lambda: [yaml.safe_load(file.read_text()) for file in files]


# Functions


@case(2, "runs")
def results(n: int) -> Pair:
    finished_study(n)
    return lambda: zoo.results("study"), plain_results


@case(400_000, "weights")
def create_model(n: int) -> Pair:
    sizes = {"in_features": COLUMNS, "out_features": 1, "width": round(n**0.5)}
    return lambda: zoo.create_model("mlp", **sizes), lambda: mlp(sizes["width"])


@case(2_000_000, "weights")
def save(n: int) -> Pair:
    model = zoo.models.MLP(COLUMNS, 1, round(n**0.5))
    return lambda: zoo.save(model, "m.safetensors"), lambda: torch.save(model.state_dict(), "m.pt")


@case(2_000_000, "weights")
def load(n: int) -> Pair:
    width = round(n**0.5)
    zoo.save(zoo.models.MLP(COLUMNS, 1, width), "m.safetensors")
    torch.save(mlp(width).state_dict(), "m.pt")
    return lambda: zoo.load("m.safetensors"), lambda: mlp(width).load_state_dict(torch.load("m.pt"))


@case(20_000, "rows")
def trained_model(n: int) -> Pair:
    x, y = samples(n)
    task = zoo.tasks.Regression(mlp())
    model = zoo.TrainedModel.of(task, datamodules.Tensors((x[:100], y[:100])))
    plain = torch.no_grad(lambda: torch.cat([task.model(part) for part in x.split(128)]))
    return lambda: torch.tensor(model.predict(x).to_numpy()), plain


@case(8000, "rows")
def from_recipe(n: int) -> Pair:
    write_table(n)
    return lambda: zoo.from_recipe("recipe.yaml"), lambda: (plain_splits(), mlp())


@case(1000, "rows")
def keep_best(n: int) -> Pair:
    data = datamodules.Tensors(samples(n))
    options = {"max_epochs": 4, "logger": False, "enable_progress_bar": False}

    def fit_with(callback: Any, **more: Any) -> None:
        Trainer(callbacks=[callback], **options, **more).fit(zoo.tasks.Regression(mlp()), data)

    return (
        lambda: fit_with(zoo.KeepBest(), enable_checkpointing=False),
        lambda: fit_with(ModelCheckpoint(monitor="val_rmse")),
    )


@case(400_000, "weights")
def parameterize(n: int) -> Pair:
    model = mlp(round(n**0.5))

    def plain() -> None:
        for weight in copy.deepcopy(model).parameters():
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)

    return lambda: zoo.parameterize(model, "standard", w_std=1.0), plain


@case(40_000, "weights")
def with_mup_rates(n: int) -> Pair:
    model = zoo.models.MLP(COLUMNS, 1, round(n**0.5), parameterization="mup")
    model(samples(64)[0]).sum().backward()
    ours = zoo.with_mup_rates(torch.optim.Adam(model.parameters()), model)
    plain = torch.optim.Adam([{"params": [w], "lr": 1 / w.shape[-1]} for w in model.parameters()])
    return lambda: [ours.step() for _ in range(20)], lambda: [plain.step() for _ in range(20)]


@case(500, "rows against 1,000")
def infinite_width(n: int) -> Pair:
    x1, x2 = samples(n)[0], samples(1000)[0]
    return lambda: twin()(x1, x2).ntk, lambda: plain_kernels(x1, x2)[1]


@case(500, "rows against 1,000")
def sign_kernel(n: int) -> Pair:
    x1, x2 = (F.normalize(samples(count)[0].double()) for count in (n, 1000))
    slope = math.gamma(COLUMNS / 2) / (2 * math.pi**0.5 * math.gamma((COLUMNS + 1) / 2))
    return lambda: zoo.SignKernel(2.0)(x1, x2).nngp, lambda: 1 - slope * torch.cdist(x1, x2)


@case(500, "rows against 1,000")
def gram_store(n: int) -> Pair:
    x1, x2, numbers = samples(n)[0], samples(1000)[0], itertools.count()
    return (
        lambda: zoo.GramStore(f"grams{next(numbers)}").compute(twin(), x1, x2),
        lambda: torch.save(plain_kernels(x1, x2), "plain.pt"),
    )


@case(250, "rows")
def kernel_regressor(n: int) -> Pair:
    (x, y), new = samples(n), samples(500)[0]

    def plain() -> None:
        plain_kernels(new, x)[1] @ plain_ridge(plain_kernels(x, x)[1], y)

    return lambda: zoo.KernelRegressor(twin()).fit(x, y).predict(new), plain


@case(250, "rows")
def kernel_classifier(n: int) -> Pair:
    x, new = samples(n)[0], samples(500)[0]
    labels = x[:, :4].argmax(1)

    def plain() -> None:
        plain_kernels(new, x)[1] @ plain_ridge(plain_kernels(x, x)[1], F.one_hot(labels))

    return lambda: zoo.KernelClassifier(twin()).fit(x, labels).predict_proba(new), plain


@case(2000, "rows")
def kernel_features(n: int) -> Pair:
    x = samples(n)[0]

    def plain() -> None:  # Nystrom's method
        values, vectors = torch.linalg.eigh(plain_kernels(x[:512], x[:512])[1])
        plain_kernels(x, x[:512])[1] @ (vectors * values.rsqrt())

    return lambda: zoo.KernelFeatures(twin(), n_components=512).fit_transform(x), plain


@case(200, "rows")
def training_dynamics(n: int) -> Pair:
    (x, y), new, rate = samples(n), samples(500)[0], 0.1 / n

    def plain() -> Tensor:
        values, vectors = torch.linalg.eigh(plain_kernels(x, x)[1])
        gains = (1 - (1 - rate * values) ** 100) / values
        return plain_kernels(new, x)[1] @ (vectors @ (gains[:, None] * (vectors.T @ y.double())))

    return lambda: zoo.TrainingDynamics(twin()).fit(x, y).predict(new, 100, rate), plain


@case(300, "rows")
def log_marginal_likelihood(n: int) -> Pair:
    x, y = samples(n)
    gram, y = plain_kernels(x, x)[0], y[:, 0].double()

    def plain() -> Tensor:
        covariance = gram + 0.1 * torch.eye(n)
        return torch.distributions.MultivariateNormal(
            0 * y, covariance, validate_args=False
        ).log_prob(y)

    return lambda: zoo.log_marginal_likelihood(gram, y, 0.1), plain


@case(200, "rows")
def empirical_ntk(n: int) -> Pair:
    model, x = mlp(), samples(n)[0]
    return lambda: zoo.empirical_ntk(model, x), lambda: plain_ntk(*outputs_of(model), x)


@case(5000, "rows")
def tangent_operator(n: int) -> Pair:
    model, (x, v) = mlp(), samples(n)
    function, weights = outputs_of(model)

    def plain() -> Tensor:
        step = vjp(lambda weights: function(weights, x), weights)[1](v)
        return jvp(lambda weights: function(weights, x), (weights,), step)[1]

    return lambda: zoo.TangentOperator(model, x) @ v, plain


@case(5000, "rows")
def linearize(n: int) -> Pair:
    model, x = mlp(), samples(n)[0]
    function, weights = outputs_of(model)
    change = {name: torch.zeros_like(w, requires_grad=True) for name, w in weights.items()}
    return (
        lambda: zoo.linearize(model)(x),
        lambda: sum(jvp(lambda weights: function(weights, x), (weights,), (change,))),
    )


@case(100, "points")
def residual_ntk(n: int) -> Pair:
    model = nn.Sequential(
        nn.Linear(1, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 1)
    )
    (function, weights), x = outputs_of(model), torch.rand(n, 1)

    def slope(u: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.autograd.grad(u(x).sum(), x, create_graph=True)[0]

    return (
        lambda: zoo.ResidualNTK(model, equation=(slope, x)).dense(),
        lambda: plain_ntk(grad(lambda *given: function(*given).sum(), 1), weights, x),
    )


@case(2000, "rows")
def resample(n: int) -> Pair:
    model, x = mlp(512), samples(n)[0]

    def plain() -> None:  # distillation, with as many steps
        optimizer, y = torch.optim.Adam((student := mlp(48)).parameters()), model(x).detach()
        for rows in torch.randint(n, (500, 256)):
            optimizer.zero_grad()
            F.mse_loss(student(x[rows]), y[rows]).backward()
            optimizer.step()

    return lambda: zoo.resample(model, 48, x, steps=500), plain


@case(7000, "points")
def find_neighbours(n: int) -> Pair:
    pos = torch.rand(n, 3)
    return lambda: zoo.layers.find_neighbours(pos, k=12), lambda: cKDTree(pos).query(pos, 12)


@case(100, "images")
def fit_layers(n: int) -> Pair:
    x = torch.rand(n, 3, 24, 24)
    return (
        lambda: zoo.layers.fit_layers(zoo.layers.PatchWhitening(3), x),
        lambda: torch.linalg.eigh(F.unfold(x, 3).transpose(0, 1).flatten(1).double().cov()),
    )


@case(20_000, "rows")
def table(n: int) -> Pair:
    write_table(n)
    return lambda: datamodules.Table("table.csv").splits, plain_splits


@case(30_000, "points")
def read_points(n: int) -> Pair:
    pd.DataFrame(torch.rand(n, 3), columns=[*"xyz"]).to_csv("cloud.csv", index=False)
    return lambda: datamodules.read_points("cloud.csv"), lambda: pd.read_csv("cloud.csv")


# Measuring


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def measured(call: Call) -> tuple[float, int, object]:
    """Return a call's CPU time, its peak memory, and its result if that is a tensor."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would hide in what was freed before it
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status("VmRSS"), cpu_seconds()
    result = call()
    seconds, peak = cpu_seconds() - start, status("VmHWM") - before
    if isinstance(result, subprocess.CompletedProcess):
        peak = int(result.stderr.split()[-1]) * 1024
    return seconds, peak, result if isinstance(result, Tensor) else None


def race(pair: Pair, seconds: float) -> np.ndarray:
    """Return `[2 ways, seconds and bytes]`. They take turns, and so meet the same load."""
    turns: list[list[tuple[float, int]]] = []
    while len(turns) < MOST_TURNS and sum(way[0] for turn in turns for way in turn) < seconds:
        (*ours, found), (*plain, expected) = map(measured, pair)
        turns.append([ours, plain])
        if found is not None and expected is not None:
            error = (found - expected).norm() / expected.norm()
            assert error < 1e-3, f"The two ways differ by {error:.0e}"
    return np.min(turns, 0)


def row_of(name: str, profile: bool) -> str:
    (prepare, size, unit), found = CASES[name], []
    torch.manual_seed(0)
    for count in dict.fromkeys([size, 10 * size]):
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            pair = prepare(count)
            if not (found or name.startswith("cold")):
                [call() for call in pair]  # first calls import and compile
                gc.freeze()  # as the command does with what it has imported
            found.append(race(pair, COLD_SECONDS if name.startswith("cold") else WARM_SECONDS))
            if profile:
                (profiler := cProfile.Profile(time.process_time)).runcall(pair[0])
                pstats.Stats(profiler, stream=sys.stderr).sort_stats("cumtime").print_stats(45)
    (small, plain_small), (large, plain_large) = found[0], found[-1]
    cells = (
        f"`{name}`",
        f"{size:,} {unit}" if size else "",
        f"{1e3 * small[0]:,.0f} ({small[0] / plain_small[0]:.1f})",
        f"{1e3 * large[0]:,.0f} ({large[0] / plain_large[0]:.1f})",
        f"{large[0] / small[0]:.1f}",
        f"{large[1] / 1e6:,.0f} ({plain_large[1] / 1e6:,.0f})",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=" ".join(CASES)
    )
    parser.add_argument("--profile", action="store_true", help="show where our time goes")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| case | input | ms (times plain) | ten times the input | growth | its MB (plain) |")
    print("|---" * 6 + "|", flush=True)
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print(pool.submit(row_of, name, options.profile).result(), flush=True)


if __name__ == "__main__":
    main()

"""Runs each use on the simulated GPU, and writes report.json. Arguments pick some by name."""

import simulated_cuda  # isort: skip

import json
import pickle
import shutil
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset
from torch_geometric.data import Batch, Data

import zoo as package
from datamodules import Tensors
from datamodules.functions.equations.darcy import DarcyFlow
from datamodules.functions.equations.periodic import NavierStokes
from zoo.cli import main
from zoo.comparison.baselines.vectors import GradientBoosting, RandomForest
from zoo.data import batches
from zoo.kernels.backends import fusion

fusion.MAX_GPU_SIDE = 0  # Triton needs a real one
RandomForest.grid = GradientBoosting.grid = {}  # their tuning is NumPy's alone
USES, NAMES = {}, set()
BRIEFLY = {"trainer.max_steps": 2, "data.max_train_samples": 4, "data.max_test_samples": 2}
OPTIONS = " ".join(f"--{key} {value}" for key, value in BRIEFLY.items())


class Noting:
    """The package, which notes the names that are taken from it."""

    def __getattr__(self, name):
        NAMES.add(name)
        return getattr(package, name)


zoo = Noting()


def use(function):
    USES[function.__name__] = function
    return function


def command(line):
    NAMES.add(f"zoo {line.split()[0]}")
    assert not main(line.split()), line


def on_both(function):
    """A function of a device must give the CPU's numbers on the GPU, and leave them there."""

    def compared():
        results = []
        for device in "cpu", "cuda":
            torch.manual_seed(0)
            results.append(tree_leaves(list(function(device))))
        assert all(result.is_cuda for result in results[1] if isinstance(result, torch.Tensor))
        on_cpu = [batches.map_tensors(torch.Tensor.cpu, result) for result in results[1]]
        torch.testing.assert_close(on_cpu, results[0], rtol=1e-3, atol=1e-4)

    USES[function.__name__] = compared


def mlp(*more):
    return nn.Sequential(nn.Linear(3, 4), *more, nn.ReLU(), nn.Linear(4, 2))


def data(device, count=12):
    return torch.randn(count, 3).to(device), torch.randn(count, 2).to(device)


@use
def misuse():
    x = torch.ones(2, 2).cuda()
    x + torch.ones(2), x.numpy(), pickle.dumps(x), x.long() @ x.long()
    x.normal_(generator=torch.Generator())


@use
def without_a_device():
    command("list")
    command("verify finite")
    assert len(zoo.list_models())
    run = Path(__file__).parents[1] / "stored/3e19fbe/runs/finished"
    assert len(zoo.results(shutil.copytree(run, "released"))) == 3
    command("report released")


@on_both
def mup(device):
    x, _ = data(device)
    model = zoo.parameterize(mlp(nn.Tanh()), "mup", base=4).to(device)
    optimizer = zoo.with_mup_rates(torch.optim.SGD(model.parameters(), 0.1), model)
    model(x).square().mean().backward()
    optimizer.step()
    yield model(x).sum().item()
    zoo.parameterize(model, "mup")(x)


@on_both
def continuous_layers(device):
    x, _ = data(device)
    for weight, length in ("affine", None), ("spline", None), ("constant", 0.3), ("mlp", 0.3):
        options = {"weight": weight, "correlation_length": length, "roughness": 0.1, "min_nodes": 2}
        model = zoo.models.ContinuousMLP(3, 2, 6, activation="silu", **options).to(device)
        model = model.refine(2).with_width(15)
        layer, z = model.layers[0], torch.linspace(0, 1, 5)
        loss = model(x).sum() + model.eval()(x).sum() + layer.penalty()
        loss.backward()
        zoo.with_mup_rates(torch.optim.SGD(model.parameters(), 0.01), model).step()
        parts = layer.weight_at(z), layer.density_at(z), layer.to_finite(4)(x), layer.offset
        yield sum(part.sum().item() for part in parts)


@on_both
def resampling(device):
    x, _ = data(device)
    continuous = zoo.models.ContinuousMLP.from_finite(mlp(nn.BatchNorm1d(4)).to(device))
    for model in continuous, mlp().to(device), zoo.models.ContinuousMLP(3, 2, 4, 2).to(device):
        yield zoo.resample(model, 3, x.cpu(), steps=2)(x)
        yield zoo.resample(model, 5)(x)


@on_both
def twins(device):
    class Twice(nn.Module):
        def forward(self, x):
            return x + x

    zoo.kernel_rule(Twice)(lambda call, x: x.scaled(2))
    x, y = data(device)
    model = zoo.parameterize(mlp(Twice()).to(device), "ntk")
    kernel = zoo.infinite_width(model, w_std=(w_std := torch.tensor(1.5, requires_grad=True)))
    zoo.log_marginal_likelihood(kernel(x).nngp, y.cpu(), torch.tensor(0.1)).backward()
    yield kernel(x[:2], x), kernel.diagonal(x), w_std.grad.item(), zoo.SignKernel(9)(x)
    convnet = zoo.models.ConvNet((2, 4, 4), 1, width=4, depth=2).to(device)
    yield zoo.infinite_width(convnet, backend="plain")(torch.randn(2, 2, 4, 4).to(device))
    images = torch.randn(2, 2, 4, 4).to(device)
    blurred = zoo.models.BlurredConvNet((2, 4, 4), 1, width=4, cells=(3, 2)).to(device)
    yield zoo.layers.fit_layers(blurred, images)(images).sum().item()
    yield zoo.infinite_width(blurred.eval())(images)
    with pytest.raises(zoo.NoTwinError):
        zoo.infinite_width(mlp(nn.Softmax(1)).to(device))(x)


@on_both
def features(device):
    convolutions = nn.Conv2d(2, 16, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(16, 16, 2)
    head = (
        nn.GroupNorm(1, 16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64, 16),
        nn.Tanh(),
        nn.Linear(16, 1),
    )
    images, (x, _) = torch.randn(12, 2, 6, 6).double().to(device), data(device)
    for model, samples in (nn.Sequential(*convolutions, *head), images), (mlp(), x):
        fitted = zoo.KernelFeatures(zoo.infinite_width(model), n_components=8).fit(samples)
        z = fitted.transform(samples)
        yield z @ z.T, fitted.error(samples), fitted.transform(samples.cpu()).norm().item()
    clouds = Data(pos=torch.rand(40, 3).double(), batch=torch.arange(40) // 20).to(device)
    unet = zoo.infinite_width(zoo.models.PCCNSegmentation(0, 1, voxels=(0.5,), k=3))
    twin = zoo.KernelRegressor(unet, "nngp", 0.1, solver="features", n_components=8)
    yield twin.fit(clouds, clouds.pos[:, 2]).predict(clouds)
    robust = zoo.models.PCCN(0, 2, width=4, points=(6,), k=5, robust=True, own_frame=True)
    yield robust.double().to(device)(clouds)
    yield zoo.KernelFeatures(zoo.SignKernel(9), n_components=8).fit_transform(x)


@on_both
def voxels_built_on_the_device(device):
    model = zoo.models.PCCNSegmentation(
        0, 3, voxels=(0.2, 0.5), radius=2, point_head=True, radial=True
    )
    clouds = Data(pos=torch.rand(90, 3), y=torch.arange(90) % 3 - 1)
    batch = Batch.from_data_list([clouds, Data(pos=2 * clouds.pos, y=clouds.y)]).to(device)
    task = zoo.tasks.Segmentation(model, 3, lovasz=1).to(device)
    loss = task.loss_of(logits := task.predict(batch), batch)
    yield logits, loss, torch.autograd.grad(loss, model.unet.lift.weight)


@on_both
def regressors(device):
    (x, y), kernel = data(device), zoo.infinite_width(zoo.models.MLP(3, 2, depth=1))
    new, store = data(device, 3)[0], zoo.GramStore(f"store-{device}", block=8)
    for options in {}, {"kind": "nngp", "solver": "cg", "ridge": 0.1}, {"store": store}:
        gp = zoo.KernelRegressor(kernel, **options).fit(x, y.cpu())
        yield gp.predict(new, return_std=True), gp.predict(new, return_cov=True), gp.score(x, y)
    yield gp.score(x, y.cpu().numpy(), sample_weight=x[:, 0].abs())
    gp = zoo.KernelRegressor(kernel, solver="nystrom", landmarks=4).fit(x, y)
    yield gp.predict(new)
    gp = zoo.KernelRegressor(kernel, solver="features", n_components=8, store=store)
    yield gp.fit(x, y.cpu()).predict(new, return_std=True), gp.predict(new, return_cov=True)
    gp.fit(x, y, validation=data(device, 3), class_weights=[1, 2], copies=[-x])
    yield gp.predict(new, return_std=True)
    gp = zoo.KernelRegressor("precomputed").fit(kernel(x), y)
    yield gp.predict(kernel(new, x), return_cov=True, prior=kernel(new).nngp.cpu())

    gp = zoo.KernelRegressor(kernel, ridge=0.1).fit(x, y.requires_grad_())
    yield torch.autograd.grad(gp.predict(new, return_std=True)[1].sum(), y)
    gp = zoo.KernelRegressor(kernel).fit(x, y.detach())
    yield gp.predict(new.cpu().numpy()), gp.predict(new.cpu(), return_std=True)[1].tolist()
    zoo.save(gp, "gp.safetensors")
    yield zoo.load("gp.safetensors").predict(new, return_std=True)


@on_both
def fitted_priors_classes_and_added_samples(device):
    (x, y), new = data(device), data(device, 3)[0]
    gp = zoo.KernelRegressor(kind="nngp", fit_prior=True).fit(x, y, x[:, 0].abs().cpu())
    yield gp.predict(new, return_std=True), gp.sample_y(new, 2, with_noise=False)
    network = zoo.parameterize(gp.kernel_.network(), prior=gp.prior_)
    yield zoo.infinite_width(network)(new).nngp
    gp = zoo.KernelRegressor(2 * gp.kernel_ + zoo.SignKernel(9)).fit(x, y, noise=x[:, 0].abs())
    yield gp.partial_fit(-new.cpu(), y[:3], noise=0.1).predict(new, return_std=True)
    classifier = zoo.KernelClassifier().fit(x, labels := x[:, 0] > x[:, 0].median())
    yield classifier.predict_proba(new), classifier.predict(new).long(), classifier.score(x, labels)


@on_both
def dynamics(device):
    x, y = data(device)
    found = zoo.TrainingDynamics(zoo.infinite_width(mlp())).fit(x, y.cpu())
    yield found.predict(x[:2], [1, 10], found.max_learning_rate / 2, return_cov=True)
    yield found.predict(x[:2].cpu(), 1, 0.1, flow=True).tolist()


@on_both
def finite_networks(device):
    x, rnn = data(device, 4)[0], zoo.models.RNN((2, 3), 2, width=4).eval()
    for model, samples in (mlp(), x), (mlp(nn.BatchNorm1d(4)), x), (rnn, x.view(2, 2, 3)):
        yield zoo.empirical_ntk(model.to(device), samples, block=True)
        linear = zoo.linearize(model)
        yield torch.autograd.grad(linear(samples).square().sum(), list(linear.changes))
    ntk = zoo.TangentOperator(mlp().to(device), x)
    values = ntk.eigh(2)[0]
    yield values, ntk.solve(ntk @ ntk.diagonal(), values[0].item())
    sampled = zoo.infinite_width(mlp, method="monte_carlo", samples=2)
    yield (both := sampled(x[:2], x)), both.stderr, sampled.diagonal(x)
    smooth = nn.Sequential(nn.Linear(x.shape[1], 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    slope = lambda u, x: torch.autograd.grad(u(x).sum(), x, create_graph=True)[0][:, 0]  # noqa: E731
    for model in smooth, zoo.infinite_width(smooth, "standard"):
        yield zoo.ResidualNTK(model, equation=(slope, x)).dense()


@on_both
def functions_and_points(device):
    for recipe, smaller in (
        ("antiderivative/operator", {"model.modes": 4, "model.out_modes": 4}),
        ("shapes/pccn", {"model.points": [4], "model.k": 4, "data.max_points": 16}),
    ):
        task, source = zoo.from_recipe(recipe, **smaller, data={"max_train_samples": 3})
        example = task.twin_example(next(iter(source.train_dataloader())))
        x, y = (batches.to_device(part, torch.device(device)) for part in example)
        gp = zoo.KernelRegressor(zoo.infinite_width(task.model.to(device), rank=2)).fit(x, y)
        yield gp.predict(batches.take(x, slice(1)), return_std=True), gp.score(x, y)


@on_both
def motion_of_objects(device):
    pos = torch.rand(300, 3) * torch.tensor([8, 8, 2])
    model, pair = zoo.models.PCCNObjectFlow(0, width=4), Data(pos=pos, next_pos=pos + 0.1)
    yield model.to(device)(model.transform(pair).to(device)), model(pair.to(device))


@use
def compare_a_module():
    for model_on, data_on in ("cuda", "cpu"), ("cpu", "cuda"):
        model, samples = mlp().to(model_on), data(data_on, 20)
        rows = zoo.compare(model, samples, trainer={"max_steps": 2})
        assert np.isfinite(rows["test"]).all()
        assert model[0].weight.device.type == model_on
    task, samples = zoo.tasks.Regression(mlp()).cuda(), TensorDataset(*data("cuda", 20))
    zoo.compare(task, samples, trainer={"max_steps": 2}, predictors=["network"])


@use
def compare_splits_and_uncertainty():
    options = {"seeds": 2, "splits": 2, "predictors": "network,nngp", "trainer.max_steps": 1}
    assert len(zoo.compare(mlp, data("cuda", 20), **options).attrs["uncertainty"]) == 3


@use
def own_trainer():
    source = Tensors(samples := data("cpu", 20))
    task = zoo.tasks.Regression(nn.Sequential(zoo.layers.ContinuousHidden(3, 2)))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=2, callbacks=[zoo.KeepBest()], **options).fit(task, source)
    trained = zoo.TrainedModel.of(task.cuda())
    zoo.save(trained, "own.safetensors")
    loaded = zoo.load("own.safetensors", model=task.model)
    np.testing.assert_allclose(trained.predict(samples[0].cuda()), loaded.predict(samples[0]))


@use
def pretrained():
    network = zoo.create_model("antiderivative/operator", pretrained=True).cuda()
    assert network(torch.randn(2, 1, 32).cuda()).is_cuda
    trained, x = zoo.load("antiderivative/operator"), torch.randn(2, 1, 32)
    truth = trained.predict(x).values
    torch.testing.assert_close(trained.cuda().predict(x.cuda()).values, truth)


@use
def explain_a_recurrent_network():
    samples = torch.randn(8, 2, 2), torch.randn(8, 1)
    zoo.compare(
        lambda width: zoo.models.RNN((2, 2), 1, width),
        Tensors(samples, val_fraction=0.3),
        **{"explain": True, "iterations": 2, "widths": [2], "trainer.max_steps": 1},
    )


@use
def compare_a_learning_curve():
    sizes = "--vary data.train_subset=3,all --vary twin.solver=cholesky,features"
    command(f"compare digits/continuous-mlp {OPTIONS} {sizes} --predictors nngp --out curve")


@use
def compare_images():
    command(f"compare digits/convnet {OPTIONS} --model.width 4 --model.depth 2 --out images")


@use
def compare_functions():
    small = "--model.modes 4 --model.depth 1 --model.width 2 --twin.max_points 8"
    command(f"compare meshes/operator {OPTIONS} {small} --out functions")


@on_both
def benchmarks(device):
    fields = (
        simulation.run([np.random.default_rng(0)], torch.device(device))
        for simulation in (DarcyFlow(7), NavierStokes(0.1, 1, 4, 16, 2))
    )
    yield [1e3 * values for each in fields for values in each.values()]
    square, values = ((0, 1), (0, 1)), torch.randn(2, 1, 6, 6).to(device)
    radial = {"basis": "fourier", "mixing": "radial", "nodes": 4}
    for name, options in ("operator-network", radial), ("fno", {}), ("deeponet", {}):
        model = zoo.create_model(
            name, in_channels=1, out_channels=1, domain=square, width=2, depth=1, modes=3, **options
        )
        yield model.to(device)(values)


@on_both
def operator_losses(device):
    def residual(f, u):
        assert isinstance(u, zoo.tasks.SampledFunction)
        if u.mesh.is_whole_grid:
            u = u.periodic(x=7 / 6)
            return u.d("xy") - f.values, u.values * u.boundary
        return u.d("xy") - f.values * u.coordinates[0]

    task = zoo.tasks.OperatorRegression(nn.Identity(), h1_weight=1, residual=residual).to(device)
    axes = (torch.linspace(0, 1, 7).to(device),) * 2
    for points, shape in (axes, (7, 7)), (torch.rand(49, 2).to(device), (49,)):
        f, y, u = torch.randn(3, 2, 1, *shape).to(device)
        x = {"values": f, "points": points, "queries": points}
        yield task.loss_of(u, (x, y, torch.ones_like(y[:1])))


@use
def compare_spectra():
    spectra, wavelengths = torch.randn(12, 8), torch.rand(12, 8)
    torch.save({"f": spectra, "wavelengths": wavelengths, "y": spectra[:, 0]}, "spectra.pt")
    command(
        f"compare pairs/functional {OPTIONS} --data.path spectra.pt --model.modes 2 --out labels"
    )


@use
def compare_points():
    small = "--data.max_points 16 --model.points [4] --model.k 4 --twin.rank 2 --twin.solver auto"
    command(f"compare shapes/pccn {OPTIONS} {small} --twin.copies 0 --out points")


@use
def from_a_table_to_a_file():
    np.savetxt("table.csv", np.random.default_rng(0).normal(size=(20, 3)), "%.3f", ",")
    recipe = "table/continuous-mlp --data.path table.csv --trainer.max_steps 2"
    command(f"fit {recipe} --trainer.precision bf16-mixed --out fitted")
    command("validate fitted")
    command("test fitted")
    command("predict fitted table.csv --out by-network")
    command("export fitted --out fitted.pt2")
    command("export fitted --width 4 --steps 2 --out narrow.safetensors")
    command(f"compare {recipe} --predictors [nngp] --out compared")
    command(f"predict {next(Path('compared').rglob('nngp.safetensors'))} table.csv --out by-twin")


def outcome(name):
    simulated_cuda.FAULTS.clear(), NAMES.clear()
    before, start, error = simulated_cuda.operations, time.process_time(), None
    try:
        torch.manual_seed(0)
        USES[name]()
    except (Exception, SystemExit):
        error = traceback.format_exc()
    found = {"error": error, "faults": dict(simulated_cuda.FAULTS), "names": sorted(NAMES)}
    operations = simulated_cuda.operations - before
    return found | {"operations": operations, "seconds": time.process_time() - start}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report = {name: outcome(name) for name in sys.argv[1:] or USES}
    Path("report.json").write_text(json.dumps(report, indent=1))

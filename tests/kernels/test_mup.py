"""muP: its rates against a network of duplicated units, its sizes, its files and its refusals."""

import copy
from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn, optim
from torch.nn import functional as F

import zoo
from datamodules import Tensors
from tests.models.shipped import ARGUMENTS, example, tiny
from zoo.data import batches
from zoo.layers import ContinuousHidden
from zoo.layers.gaussian import Prior
from zoo.layers.mup import Ratios, ratios_of
from zoo.models import MLP, ContinuousMLP

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.02, eps=1e-2, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.02, eps=1e-2, weight_decay=1.0),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-2, weight_decay=0.1),
}


def mlp(width):
    layers = nn.Linear(5, width), nn.Tanh(), nn.Linear(width, width), nn.LayerNorm(width)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 2))


class ConvNet(nn.Module):
    """Its layers are registered in another order than they are called."""

    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(4 * width, 2)
        self.up = nn.ConvTranspose2d(width, width, 1)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.first, self.norm = nn.Conv2d(2, width, 3, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.head((x + self.up(self.depthwise(x).tanh())).flatten(1))


def trained(model, x, make, steps=4):
    """Return the outputs after some steps, under a schedule that sets the rates itself."""
    optimizer = make(model.parameters())
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps + 1)
    zoo.with_mup_rates(zoo.with_mup_rates(optimizer, model), model)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x.flatten(1)[:, :2]).square().mean().backward()
        optimizer.step()
        schedule.step()
    return model(x).detach()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize(("build", "shape"), [(mlp, (5,)), (ConvNet, (2, 4, 4))])
def test_three_copies_of_each_unit_train_as_the_base_does(build, shape, has_base, optimizer):
    base, x = build(4).double(), torch.randn(9, *shape).double()
    wide = zoo.parameterize(build(12), "mup", base=build(4) if has_base else 4).double()
    for (name, ours), theirs in zip(wide.named_parameters(), base.parameters(), strict=True):
        copies = theirs.repeat([a // b for a, b in zip(ours.shape, theirs.shape, strict=True)])
        sums_copies = ours.ndim > 1 and ours.shape[1] > theirs.shape[1]
        assert sums_copies == (name in ("2.weight", "5.weight", "up.weight", "head.weight"))
        ours.data = copies.detach() / (3 if sums_copies else 1)
    before, make = base(x), OPTIMIZERS[optimizer]
    torch.testing.assert_close(trained(wide, x, make), after := trained(base, x, make))
    assert (after - before).norm() > 0.01 * before.norm()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_refined_pieces_train_as_the_coarse_ones_do(optimizer):
    coarse = ContinuousMLP(5, 2, 8, 2, "constant", parameterization="mup").double()
    fine, x = copy.deepcopy(coarse), torch.randn(9, 5).double()
    fine.layers = nn.Sequential(*(layer.refine(4) for layer in fine.layers))
    make = OPTIMIZERS[optimizer]
    torch.testing.assert_close(trained(fine, x, make), trained(coarse, x, make))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("depth", [1, 2])
def test_mean_field_training_has_a_limit(optimizer, depth):
    x, outputs = torch.randn(9, 5), []
    for width in 128, 512:
        model = ContinuousMLP(5, 1, width, depth, activation="relu", parameterization="mean-field")
        steps = zoo.with_mup_rates(optimizer(model.parameters(), 0.1), model)
        for _ in range(30):
            steps.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            steps.step()
        outputs.append(model(x))
    assert outputs[1].std() > 0.1
    assert (outputs[0] - outputs[1]).norm() < 0.3 * outputs[1].norm()


def test_the_readout_alone_starts_smaller_and_the_twin_knows():
    def variances(model):
        return [(w.var() * w.shape[1]).item() for w in model.parameters() if w.ndim == 2]

    ours, x = MLP(40, 40, 512, parameterization="mup", b_std=0.0), torch.randn(3, 40)
    standard = zoo.parameterize(ours, "standard")
    assert variances(standard) == pytest.approx([2, 2, 2], rel=0.05)
    assert not ratios_of(standard)
    again = zoo.parameterize(ours), zoo.parameterize(ours, "mup"), zoo.parameterize(ours, b_std=0.0)
    for model in ours, zoo.parameterize(zoo.parameterize(ours, "ntk"), "mup"), *again:
        assert variances(model) == pytest.approx([2, 2, 2 / 16], rel=0.05)
        assert ratios_of(model) == ratios_of(ours)
        nngp = zoo.infinite_width(model)(x).nngp
        torch.testing.assert_close(16 * nngp, zoo.infinite_width(standard)(x).nngp)
    for options in {"w_std": 1.0}, {"parameterization": "ntk"}:
        drawn = zoo.infinite_width(zoo.parameterize(ours, **options))
        torch.testing.assert_close(drawn(x), zoo.infinite_width(ours, **options)(x))


def test_a_fixed_scale_is_the_bases():
    def fixed(width):
        model = mlp(width)
        for layer in model[0], model[2], model[5]:
            nn.init.normal_(layer.weight, std=0.02)
        return model

    with pytest.raises(ValueError, match=r"goes as 1 / fan-in.*'0.weight'"):
        zoo.parameterize(fixed(256), "mup")
    model = zoo.parameterize(fixed(1024), "mup", base=fixed(256))
    stds = [model[index].weight.std().item() for index in (0, 2, 5)]
    assert stds == pytest.approx([0.02, 0.01, 0.005], rel=0.06)


@pytest.mark.filterwarnings("ignore:.*not among the")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_of_our_models_takes_it_and_is_saved_with_it(name, tmp_path):
    options = {"prior": Prior("mup")} if "pccn" in name else {"parameterization": "mup"}
    built, drawn = tiny(name, **options), zoo.parameterize(tiny(name), "mup", base=2)
    assert max(own.fan_in for own in ratios_of(drawn).values()) == ARGUMENTS[name]["width"] / 2
    assert ratios_of(zoo.parameterize(tiny(name), "mup")) == ratios_of(built)
    zoo.save(drawn, tmp_path / "model.safetensors")
    loaded, x = zoo.load(tmp_path / "model.safetensors").model, example(name)
    assert ratios_of(loaded) == ratios_of(drawn)
    torch.testing.assert_close(batches.call(loaded.eval(), x), batches.call(drawn.eval(), x))


def test_a_task_takes_the_rates_and_resumes_with_them(tmp_path):
    x, make = torch.randn(8, 5), OPTIMIZERS["adamw"]
    data, start = Tensors((x, x[:, :2]), (x, x[:, :2]), val_fraction=0), mlp(64)
    start = zoo.parameterize(start, "mup", base=8)
    options = {"optimizer": make, "schedule": "constant", "warmup": 0.0}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)

    def fit(task, epochs, file=None):
        trainer = Trainer(max_epochs=epochs, accelerator="cpu", enable_model_summary=False, **quiet)
        trainer.fit(task, data, ckpt_path=file)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return task.model

    fit(zoo.tasks.Regression(copy.deepcopy(start), 0.0, 1.0, **options), 2)
    task = zoo.tasks.Regression.load_from_checkpoint(
        tmp_path / "last.ckpt", model=mlp(64), **options
    )
    resumed = fit(task, 4, tmp_path / "last.ckpt")
    optimizer = zoo.with_mup_rates(make(start.parameters()), start)
    inputs, targets = next(iter(data.loader(data.splits.train)))
    for _ in range(4):
        optimizer.zero_grad()
        F.mse_loss(start(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(resumed.state_dict(), start.state_dict())


class Signs(optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {"lr": 1.0, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad.sign()


def test_a_users_optimiser_keeps_its_groups_and_states_its_rule():
    model = zoo.parameterize(mlp(128), "mup")
    groups = [{"params": model[:5].parameters()}, {"params": model[5].parameters(), "lr": 3.0}]
    optimizer, before = Signs(groups), copy.deepcopy(model)
    with pytest.raises(ValueError, match="no rates for Signs"):
        zoo.with_mup_rates(optimizer, model)
    model(torch.randn(3, 5)).sum().backward()
    zoo.with_mup_rates(optimizer, model, like="adam").step()
    moves = [(model[i].weight - before[i].weight).abs().max().item() for i in (0, 2, 5)]
    assert moves == pytest.approx([1, 1 / 4, 3 / 4])
    assert [(group["lr"], group["steps"]) for group in optimizer.param_groups] == [(1, 1), (3, 1)]


class Tokens(nn.Module):
    def __init__(self, width, shape=(1, 4)):
        super().__init__()
        self.embed, self.head = nn.Linear(5, width), nn.Linear(width, 2)
        self.position = nn.Parameter(0.5 * torch.randn(*shape, width))
        self.gain = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x):
        return self.head((self.gain * (self.embed(x) + self.position).relu()).mean(1))


def test_bare_parameters_are_drawn_again_and_keep_their_twin_through_training():
    model, x = Tokens(256), torch.randn(3, 4, 5)
    drawn, expected = zoo.parameterize(model, "ntk"), zoo.infinite_width(model, "ntk")(x)
    assert not drawn.position.equal(model.position)
    assert drawn.position.std().item() == pytest.approx(0.5, rel=0.1)
    assert drawn.gain.equal(model.gain)
    trained(drawn, x, OPTIMIZERS["adam"])
    torch.testing.assert_close(zoo.infinite_width(drawn)(x), expected)
    ratios = ratios_of(zoo.parameterize(model, "mup", base=Tokens(64)))
    assert ratios["position"] == ratios["gain"] == Ratios(1, 4)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.trunk = nn.Linear(5, 64), nn.Linear(5, 64)

    def forward(self, x):
        return (self.branch(x) * self.trunk(x)).sum(1)


def tied(width):
    model = nn.Sequential(nn.Embedding(9, width), nn.Linear(width, 9, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("model", "base", "message"),
    [
        (Branches(), None, "whether 'branch' and 'trunk' widen"),
        (Tokens(64), None, r"how 'position' \(Tokens\) widens"),
        (Tokens(64, (4,)), Tokens(32, (4,)), "inputs of 'position' from its outputs"),
        (mlp(8), mlp(4)[:3], "only one has '3.bias'"),
        (tied(8), tied(4), "untie"),
        (nn.LSTM(4, 8), nn.LSTM(4, 4), "LSTM"),
        (mlp(8), 0, "base must be a positive integer"),
    ],
)
def test_what_cannot_be_scaled_is_named(model, base, message):
    with pytest.raises(ValueError, match=message):
        zoo.parameterize(model, "mup", base=base)


def test_a_layer_alone_is_scaled_by_parameterize():
    layer = ContinuousHidden(5, 2, 128, prior=Prior("mup"))
    with pytest.raises(ValueError, match="alone cannot know"):
        zoo.with_mup_rates(optim.Adam(layer.parameters()), layer)
    ratios = ratios_of(zoo.parameterize(layer, "mup"))
    assert (ratios["knots.weight"], ratios["readout.weight"]) == ((1, 4), (4, 1))

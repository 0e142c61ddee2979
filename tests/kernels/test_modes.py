"""The finite NTK, Monte Carlo and `linearize` run a model as its training does, without noise."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import zoo
from tests.reference.wide import Net
from zoo.kernels.finite import empirical

X = torch.linspace(-1, 2, 15).double().view(5, 3).sin() / 10


def jacobian(model, y):
    """[samples, outputs, weights], for the outputs of a whole batch."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rows = (
        torch.autograd.grad(one, weights, retain_graph=True, materialize_grads=True)
        for one in y.flatten()
    )
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).unflatten(
        0, y.shape
    )


def block(left, right=None):
    return torch.einsum("akw,blw->abkl", left, left if right is None else right)


def net(middle, **parts):
    def forward(m, x):
        return m.head(middle(m, m.first(x)).tanh())

    return Net(forward, first=nn.Linear(3, 4), head=nn.Linear(4, 2), **parts).double()


def through(layer):
    return net(lambda m, h: m.layer(h), layer=layer)


def slope(m, x):
    x.requires_grad_()
    return torch.autograd.grad(m.u(x).sum(), x, create_graph=True)[0]


def residual(m, x):
    """Of a differential equation. Its derivative is too small for a check on gradients to see."""
    first = slope(m, x)
    return m.u(x) + 1e-2 * torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)[0]


def physical(function):
    return Net(function, u=nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))).double()


def without_cudnn(m, h):
    with torch.backends.cudnn.flags(enabled=False):
        return h.sin()


AS_IN_TRAINING = {
    "batch norm": lambda: through(nn.BatchNorm1d(4)),
    "over positions": lambda: net(
        lambda m, h: m.norm(h.view(-1, 2, 2, 1)).flatten(1), norm=nn.BatchNorm2d(2, momentum=None)
    ),
    "in eval mode": lambda: through(nn.BatchNorm1d(4)).eval(),
    "frozen": lambda: through(nn.BatchNorm1d(4).eval()),
    "without averages": lambda: through(nn.BatchNorm1d(4, track_running_stats=False)).eval(),
    "functional": lambda: net(lambda m, h: F.batch_norm(h, None, None, training=m.training)),
    "by hand": lambda: net(lambda m, h: (h - h.mean(0)) / h.std(0) if m.training else h),
    "a slight mixing": lambda: net(lambda m, h: h - h.mean(0) / 1000),
    "a slope": lambda: physical(slope),
    "a residual": lambda: physical(residual),
    "a Hessian": lambda: physical(
        lambda m, x: torch.vmap(torch.func.hessian(m.u))(x).flatten(1)[:, :2]
    ),
    "without cuDNN": lambda: net(without_cudnn),
}


def assert_tangent(model, reference):
    """All three ways to the tangent of `model` give the plain gradients of `reference`."""
    before, y = copy.deepcopy(model), reference(X.clone())
    rows = jacobian(reference, y)
    with torch.inference_mode():
        torch.testing.assert_close(zoo.empirical_ntk(model, X, block=True), block(rows))
    linear = zoo.linearize(model)
    torch.testing.assert_close(ours := linear(X.clone()), y)
    torch.testing.assert_close(jacobian(linear, ours), rows)
    torch.testing.assert_close(zoo.empirical_ntk(linear, X, block=True), block(rows))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]


@pytest.mark.parametrize("name", AS_IN_TRAINING)
def test_the_tangent_is_that_of_the_whole_batch(name):
    model = AS_IN_TRAINING[name]()
    assert_tangent(model, copy.deepcopy(model))


def drop_path(m, h):
    return h * h.new_empty(len(h), 1).bernoulli_(0.9) / 0.9 if m.training else h


def attended(h, p):
    return F.scaled_dot_product_attention(*[h.view(-1, 2, 2)] * 3, dropout_p=p).flatten(1)


NOISES = {
    "dropout": nn.Dropout,
    "functional dropout": lambda: Net(lambda m, h: F.dropout(h, training=m.training)),
    "dropped paths": lambda: Net(drop_path),
    "dropped layers": lambda: Net(lambda m, h: h * (not m.training or random.random() < 0.5)),
    "added noise": lambda: Net(lambda m, h: h + torch.randn_like(h) if m.training else h),
    "random slopes": nn.RReLU,
    "attention": lambda: Net(lambda m, h: attended(h, 0.5 * m.training)),
    "a transformer": lambda: Net(
        lambda m, h: m.block(h.view(-1, 2, 2)).flatten(1),
        block=nn.TransformerEncoderLayer(2, 1, 2, batch_first=True),
    ),
    "recurrent": lambda: Net(lambda m, h: m.rnn(h[None])[0][0], rnn=nn.GRU(4, 4, 2, dropout=0.5)),
}


@pytest.mark.parametrize("name", NOISES)
def test_noise_is_off_while_batch_norm_is_on(name):
    model = through(nn.Sequential(nn.BatchNorm1d(4), NOISES[name]()))
    reference = copy.deepcopy(model)
    reference.layer[1].eval()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_tangent(model, reference)


def test_dropout_that_ignores_the_mode_is_off_and_other_chance_is_refused():
    model = net(lambda m, h: F.dropout(h)).eval()
    reference = net(lambda m, h: h)
    reference.load_state_dict(model.state_dict())
    assert_tangent(model, reference)
    with pytest.raises(ValueError, match="random numbers in eval mode too"):
        zoo.empirical_ntk(net(lambda m, h: h + torch.randn_like(h)), X)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d, nn.LayerNorm])
def test_checkpoints_change_nothing(reentrant, layer):
    def thrifty(m, x):
        h = checkpoint(m.body[:2], x, use_reentrant=reentrant)
        return checkpoint_sequential(m.body[2:], 2, h, use_reentrant=reentrant)

    layers = nn.Linear(3, 4), layer(4), nn.Dropout(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)
    model = Net(thrifty, body=nn.Sequential(*layers)).double()
    reference = copy.deepcopy(model.body)
    reference[2].eval()
    assert_tangent(model, reference)
    assert "apply" not in vars(checkpointing.CheckpointFunction)
    assert issubclass(checkpointing._checkpoint_hook, torch.autograd.graph.saved_tensors_hooks)


def test_every_pass_starts_from_the_same_buffers():
    model = through(nn.utils.spectral_norm(nn.Linear(4, 4)).double())
    ours = zoo.empirical_ntk(model, X, block=True)
    torch.testing.assert_close(ours, block(jacobian(model, model(X))))


@pytest.mark.parametrize("numbers", [2**26, 1])
def test_new_samples_are_normalised_by_the_columns(numbers, monkeypatch):
    monkeypatch.setattr(empirical, "_NUMBERS", numbers)
    model, new = through(nn.BatchNorm1d(4)), torch.randn(2, 3).double()
    h, norm = model.first(X), model.layer
    normalised = (model.first(new) - h.mean(0)) / (h.var(0, correction=0) + norm.eps).sqrt()
    y = model.head((normalised * norm.weight + norm.bias).tanh())
    expected = block(jacobian(model, y), jacobian(model, model(X)))
    torch.testing.assert_close(zoo.empirical_ntk(model, new, X, block=True), expected)
    torch.testing.assert_close(zoo.empirical_ntk(model, new[:1], X, block=True), expected[:1])


def test_a_linearised_batch_norm_predicts_in_eval_mode_what_it_was_trained_to():
    linear, x = (
        zoo.linearize(through(nn.BatchNorm1d(4, momentum=1.0))),
        torch.randn(4000, 3).double(),
    )
    for change in linear.changes:
        nn.init.normal_(change)
    trained = linear(x)
    with torch.inference_mode():
        torch.testing.assert_close(linear.eval()(x[:1]), trained[:1], rtol=0, atol=5e-3)
    torch.testing.assert_close(linear.train()(x), trained)


def test_a_linearised_model_runs_under_vmap():
    linear = zoo.linearize(net(lambda m, h: h))
    nn.init.normal_(linear.changes[0])
    torch.testing.assert_close(torch.vmap(linear)(X), linear(X))


@pytest.mark.parametrize("name", ["batch norm", "by hand", "a slope", "without cuDNN"])
def test_monte_carlo_is_the_mean_of_the_networks_as_they_train(name):
    networks = []

    def build():
        model = AS_IN_TRAINING[name]()
        networks.append(copy.deepcopy(model))
        return model

    kernel = zoo.infinite_width(build, method="monte_carlo", samples=2)
    ours = kernel(X)
    blocks = sum(block(jacobian(model, model(X.clone()))) for model in networks[-2:]) / 2
    torch.testing.assert_close(ours.ntk, blocks.diagonal(dim1=2, dim2=3).mean(2))
    torch.testing.assert_close(torch.stack(kernel.diagonal(X)), torch.stack(ours).diagonal(0, 1, 2))
    if name != "by hand":
        torch.testing.assert_close(torch.stack(kernel(X[:1], X)), torch.stack(ours)[:, :1])
        own = torch.stack(kernel(X[:2], against=X))
        torch.testing.assert_close(own, torch.stack(ours)[:, :2, :2])
        own = torch.stack(kernel.diagonal(X[:1], against=X))
        torch.testing.assert_close(own, torch.stack(ours)[:, :1, 0])

"""Kernels of finite networks whose outputs have positions, straight from their gradients."""

import torch

import zoo
from zoo.data import batches
from zoo.kernels.links import Logits
from zoo.layers.gaussian import Gaussian


def dense(gram):
    return gram if isinstance(gram, torch.Tensor) else gram.dense()


def assert_wide_copies_converge(model, x, options, copies):
    """The copies' mean kernels are the twin's, within their noise and 3% for the finite width."""
    path = _last_layer(zoo.parameterize(model, **options).double(), x)
    wide = (zoo.parameterize(model, **options).double() for _ in range(copies))
    seen = torch.stack([_kernels(copy, path, x) for copy in wide], 1)
    for kernels, twin in zip(seen, zoo.infinite_width(model, **options)(x), strict=True):
        twin, noise = dense(twin), kernels.std(0) / copies**0.5
        assert noise.max() < 0.08 * twin.max(), "too noisy to tell"
        assert ((kernels.mean(0) - twin).abs() < 3 * noise + 0.03 * twin.max()).all()


def _kernels(model, last, x):
    """The output is linear in its last Gaussian weights. So its covariance over them is the sum of
    their variances times their gradients' products, which is far less noisy than sampled outputs.
    """
    weights, last = list(model.parameters()), model.get_submodule(last)
    outputs = batches.call(model, x)[:, 0].flatten()
    rows = [torch.autograd.grad(y, weights, retain_graph=True) for y in outputs]
    jacobians = (torch.stack(parts).flatten(1) for parts in zip(*rows, strict=True))
    products = {weight: j @ j.T for weight, j in zip(weights, jacobians, strict=True)}
    stds = (1, 1) if last.prior.parameterization == "ntk" else last.deviations()
    nngp = sum(std**2 * products[w] for w, std in zip(last.parameters(), stds, strict=False))
    return torch.stack([nngp, sum(products.values())])


def _last_layer(model, x):
    """The path of the weights that the backward pass reaches first, weight functions aside."""
    reached = []
    for path, layer in model.named_modules():
        if isinstance(layer, Gaussian) and ".features." not in path:
            layer.weight.register_hook(lambda _, path=path: reached.append(path))
    batches.call(model, x).sum().backward()
    return reached[0]


def assert_new_networks_agree(build, x, last, copies):
    """The twin is the mean of networks that `build` draws, by plain autograd and in eval mode.

    The matrices' terms of an NTK, and the last bias's, hide the others. So a twin with those
    frozen is held to the terms of the remaining parameters. The output is linear in the layer
    `last`, whose weights and bias the NNGP is the exact mean over.
    """
    single = batches.map_tensors(lambda t: t.float() if t.is_floating_point() else t, x)
    seen = torch.stack([_plain_kernels(build().eval(), single, last) for _ in range(copies)], 1)
    model = build().eval()
    whole = zoo.infinite_width(model)(x)
    for weight in _large_terms(model, last):
        weight.requires_grad_(False)
    twins = map(dense, (*whole, zoo.infinite_width(model)(x).ntk))
    for kind, kernels, twin in zip(("NNGP", "NTK", "NTK's rest"), seen, twins, strict=True):
        noise, error = kernels.std(0) / copies**0.5, (kernels.mean(0) - twin).abs()
        assert noise.max() <= 0.1 * twin.max(), f"the {kind} is too noisy to tell"
        assert (error <= 3 * noise + 0.03 * twin.max()).all(), (kind, kernels.mean(0), twin)


def _large_terms(model, last):
    layers = [m for m in model.modules() if type(m).__name__ in ("Linear", "Conv2d")]
    return {m.weight for m in layers if getattr(m, "groups", 1) == 1} | {
        model.get_submodule(last).bias
    }


def _plain_kernels(model, x, last):
    weights, large = [w for w in model.parameters() if w.requires_grad], _large_terms(model, last)
    last = model.get_submodule(last)
    outputs = batches.call(Logits(model), x)
    outputs = outputs[:, 0] if outputs.shape[1] == len(last.weight) else outputs.flatten()
    rows = [
        torch.autograd.grad(y, weights, retain_graph=True, materialize_grads=True) for y in outputs
    ]
    jacobians = (torch.stack(parts).reshape(len(rows), -1) for parts in zip(*rows, strict=True))
    products = {weight: j @ j.T for weight, j in zip(weights, jacobians, strict=True)}
    nngp = sum(w.detach().square().mean() * products[w] for w in last.parameters())
    rest = sum(products[w] for w in set(products) - large)
    return torch.stack([nngp, sum(products.values()), rest])

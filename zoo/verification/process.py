"""Checks of the NNGP and its posterior, against the outputs of random finite networks."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from zoo.inference import KernelRegressor
from zoo.kernels import infinite_width
from zoo.layers.gaussian import Gaussian
from zoo.models import MLP
from zoo.verification.drawing import THEORY, legend, logarithmic, side_by_side
from zoo.verification.findings import SIGMAS, Evidence, Finding, kernel_of, mean_of, standard_error
from zoo.verification.networks import FAMILIES


def gaussian() -> Evidence:
    """L ReLU layers of width n without biases give an excess kurtosis of 3 (1 + 5/n)^L - 3.

    The output is Gaussian given the last layer, and each layer multiplies its variance by an
    independent mean of n terms 2 relu(z)^2, which have mean 1 and variance 5.
    """
    figure, (left, right) = side_by_side(2)
    widths, x, findings = [32, 64, 128, 256], torch.randn(1, 8), []
    predicted = 3 * (1 + 5 / np.array(widths)) ** 2 - 3
    for width, expected in zip(widths, predicted, strict=True):
        outputs = _draws(MLP(8, 128, width, depth=2, b_std=0), x, 2000 if width < 128 else 800)
        kurtosis, error = _excess_kurtosis(outputs[:, 0])
        findings.append(
            Finding(f"excess kurtosis at width {width}", kurtosis, expected, SIGMAS * error)
        )
        left.errorbar(width, kurtosis, error, fmt="oC0", markersize=4, label="ReLU MLP")
    left.plot(widths, predicted, label="3 (1 + 5 / width)² - 3", **THEORY)
    logarithmic(left, widths, "width", "excess kurtosis (0 for a Gaussian)")
    legend(left)

    for name, family in FAMILIES.items():
        width = family.widths[1]
        model, x = family.model(64, width), family.inputs(4)
        outputs, exact = (
            _draws(model, x, 1000),
            infinite_width(model, progress=False)(x).nngp.numpy(),
        )
        covariances = outputs @ outputs.transpose(0, 2, 1) / outputs.shape[2]
        findings.append(kernel_of(f"{name}: covariance's error", covariances, exact, width))
        entries = covariances.reshape(-1, exact.size)
        points = exact.ravel(), entries.mean(0), standard_error(entries)
        right.errorbar(*points, fmt="o", markersize=3, label=f"{name}, width {width}")
    right.axline((exact.min(),) * 2, slope=1, label="equal", **THEORY)
    right.set(xlabel="entry of the NNGP", ylabel="covariance of the networks' outputs")
    legend(right)
    caption = (
        "The outputs of 800 to 2,000 random networks a point. A covariance's error is the largest "
        "among four inputs, relative to the diagonal. Bars are standard errors over the networks."
    )
    return Evidence(findings, figure, caption)


def coverage() -> Evidence:
    """Each output of a wide random network is a draw from the prior, made without the kernel."""
    noise, known, networks, outputs = 0.05**2, 6, 128, 32
    grid = torch.linspace(-3, 3, 61)
    x = torch.cat([4 * torch.rand(known) - 2, grid]).double()[:, None]
    model = MLP(1, outputs, 1024, depth=1, activation="tanh", w_std=2, b_std=2).double()
    functions = _draws(model, x, networks).transpose(1, 0, 2).reshape(len(x), -1)
    seen = functions[:known] + noise**0.5 * torch.randn(known, networks * outputs).numpy()
    gp = KernelRegressor(
        infinite_width(model, progress=False), "nngp", noise=noise, fit_intercept=False
    ).fit(x[:known], seen)
    mean, std = (part.numpy() for part in gp.predict(x[known:], return_std=True))
    scores = ((functions[known:] - mean) / std).reshape(len(grid), networks, outputs)

    def covered(level: float) -> np.ndarray:
        """A share for each network, as only those are independent."""
        return (np.abs(scores) < stats.norm.ppf((1 + level) / 2)).mean((0, 2))

    findings = [mean_of(f"share in the {p:.0%} interval", covered(p), p) for p in (0.5, 0.9, 0.99)]

    figure, (left, right) = side_by_side(2)
    band = mean[:, 0] + np.multiply.outer(stats.norm.interval(0.9), std[:, 0])
    left.fill_between(grid, *band, alpha=0.3, linewidth=0, label="90% interval")
    left.plot(grid, functions[known:, 0], color="C1", label="a network of width 1,024")
    left.plot(x[:known], seen[:, 0], "ok", markersize=3, label="its noisy observations")
    left.set(xlabel="input x", ylabel="output")
    levels = np.linspace(0.05, 0.95, 10)
    shares = [100 * covered(level).mean() for level in levels]
    right.plot(100 * levels, shares, "o", markersize=4, label=f"{networks * outputs:,} draws")
    right.plot([0, 100], [0, 100], label="equal", **THEORY)
    right.set(xlabel="level of the interval, %", ylabel="values within it, %")
    legend(left)
    legend(right)
    caption = "The posterior of a random tanh network from six noisy values: one draw, then all."
    return Evidence(findings, figure, caption)


@torch.no_grad()
def _draws(model: nn.Module, x: Tensor, count: int) -> np.ndarray:
    """[count, inputs, outputs], with the weights drawn anew each time."""
    layers, outputs = [layer for layer in model.modules() if isinstance(layer, Gaussian)], []
    for _ in range(count):
        for layer in layers:
            layer.reset_parameters()
        outputs.append(model(x))
    return torch.stack(outputs).double().numpy()


def _excess_kurtosis(outputs: np.ndarray) -> tuple[float, float]:
    """Of [networks, outputs] of mean 0, with its standard error by the delta method."""
    second, fourth = ((outputs**power).mean(1) for power in (2, 4))
    ratio = fourth.mean() / second.mean() ** 2
    influence = fourth / fourth.mean() - 2 * second / second.mean()
    return ratio - 3, ratio * float(standard_error(influence))

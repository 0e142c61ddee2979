"""Checks of the NTK, against the gradients and the training of finite networks."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from zoo.inference import TrainingDynamics
from zoo.kernels import empirical_ntk, infinite_width
from zoo.models import MLP
from zoo.verification.drawing import draw_power, legend, logarithmic, side_by_side
from zoo.verification.findings import Evidence, kernel_of, slope_of
from zoo.verification.networks import FAMILIES


def ntk() -> Evidence:
    """A network's NTK is a mean over its units, so it is off by a term in width^-1/2."""
    figure, (ax,) = side_by_side(1)
    findings, networks = [], 64
    for name, family in FAMILIES.items():
        build, x = partial(family.model, 1, parameterization="ntk"), family.inputs(4)
        exact = infinite_width(build(family.widths[0]), progress=False)(x).ntk.numpy()
        draws = np.array(
            [[empirical_ntk(build(n), x).numpy() for n in family.widths] for _ in range(networks)]
        )
        errors = np.linalg.norm(draws - exact, axis=(2, 3)) / np.linalg.norm(exact)
        findings += [
            slope_of(f"{name}: slope", family.widths, errors, -0.5),
            kernel_of(f"{name}: the widest's mean error", draws[:, -1], exact, family.widths[-1]),
        ]
        draw_power(ax, family.widths, errors, -0.5, name)
    logarithmic(ax, [16, 64, 256, 1024, 4096], "width", "relative error of the NTK")
    legend(ax)
    caption = (
        f"The NTKs of {networks} random networks a point, from their gradients, against the twin. "
        "The mean error is the largest among four inputs, relative to the diagonal."
    )
    return Evidence(findings, figure, caption)


def drift() -> Evidence:
    """Training moves each unit by width^-1/2, and its share of the NTK by as much.

    With a smooth activation those changes have random signs, which leaves 1 / width in all. The
    outputs then move as the twin's do, but for the initial NTK's error of width^-1/2.
    """
    widths, networks, steps = [256, 2048, 16384], 16, 50
    x, y = torch.randn(12, 8), torch.randn(12, 1)
    build = partial(MLP, 8, 1, depth=1, activation="tanh", parameterization="ntk")
    dynamics = TrainingDynamics(infinite_width(build(), progress=False), loss="mean").fit(
        x[:8], y[:8]
    )
    rate = dynamics.max_learning_rate / 4

    def drift_and_gap(model: nn.Module) -> tuple[float, float]:
        before, start = empirical_ntk(model, x), model(x).detach()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[:8]), y[:8]).backward()
            optimizer.step()
        predicted = dynamics.fit(x[:8], (y - start)[:8]).predict(x, steps, rate)
        assert isinstance(predicted, torch.Tensor)
        return _gap(empirical_ntk(model, x), before), _gap(model(x) - start, predicted)

    drifts, gaps = np.array([[drift_and_gap(build(n)) for _ in range(networks)] for n in widths]).T
    findings = [
        slope_of("the NTK's drift: slope", widths, drifts, -1),
        slope_of("gap to the twin's outputs: slope", widths, gaps, -0.5),
    ]
    figure, axes = side_by_side(2)
    names = "relative change of the NTK", "relative error of the predicted change"
    for ax, errors, finding, name in zip(axes, (drifts, gaps), findings, names, strict=True):
        draw_power(ax, widths, errors, finding.expected, "tanh MLP")
        logarithmic(ax, widths, "width", name)
        legend(ax)
    caption = (
        f"{networks} networks a point, after {steps} steps of gradient descent on eight random "
        "targets. The NTK stops moving, and the outputs move as the twin predicts, at those eight "
        "inputs and at four others."
    )
    return Evidence(findings, figure, caption)


def _gap(measured: Tensor, reference: Tensor) -> float:
    return ((measured - reference).norm() / reference.norm()).item()

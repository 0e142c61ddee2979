"""The check of the four function machines (Guss and Salakhutdinov, 2019), against a closed form."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from zoo.models import (
    BasisAfterFunctional,
    FunctionalAfterBasis,
    FunctionalAfterOperator,
    OperatorAfterOperator,
)
from zoo.verification.drawing import THEORY, legend, logarithmic, side_by_side
from zoo.verification.findings import Evidence, Finding

_SIZES, _STEPS = [1, 3, 12], 300
_MACHINES: dict[str, tuple[Callable[..., nn.Module], str, str]] = {
    "functional after basis": (partial(FunctionalAfterBasis, 3), "coefficients", "total"),
    "functional after operator": (partial(FunctionalAfterOperator, 1), "function", "total"),
    "operator after operator": (partial(OperatorAfterOperator, 1), "function", "running"),
    "basis after functional": (partial(BasisAfterFunctional, 1), "function", "running"),
}


def machines() -> Evidence:
    """Each learns the integral of f^2, and is tested on new functions on a grid twice as fine.

    That map is even in f, so no affine map does better than the mean, whose error here is 1. A
    mean of n random units is off by a term in n^-1/2, and training must at least keep that pace.
    """
    train, test = _examples(4096, 32), _examples(512, 64)
    figure, (ax,) = side_by_side(1)
    findings = []
    for name, (build, given, wanted) in _MACHINES.items():
        errors = []
        for size in _SIZES:
            model = _trained(build(1, width=size, modes=size), train[given], train[wanted])
            y, outputs = test[wanted], model(test[given]).detach()
            errors.append(((outputs - y).norm() / (y - y.mean(0)).norm()).item())
        slopes = np.diff(np.log(errors)) / np.diff(np.log(_SIZES))
        findings += [
            Finding(f"{name}: slope", slopes.mean(), -0.5, 0, one_sided=True),
            Finding(f"{name}: flattest slope", slopes.max(), 0, 0, one_sided=True),
        ]
        ax.plot(_SIZES, errors, "o-", markersize=4, label=name)
    ax.plot(_SIZES, np.array(_SIZES) ** -0.5, label="slope -0.5", **THEORY)
    logarithmic(ax, _SIZES, "size: the width, and the modes", "test error over that of the mean")
    ax.set_ylim(bottom=0.015)  # room for the legend
    legend(ax, "lower left")
    caption = (
        f"After {_STEPS} steps of Adam on the integral of f², up to 1 for a number and up to t for "
        "a function. The test has new functions, on a grid twice as fine. No affine map is below 1."
    )
    return Evidence(findings, figure, caption)


def _examples(count: int, points: int) -> dict[str, Tensor]:
    """Random quadratics f on the grid i / points, with their exact integrals of f^2."""
    coefficients, t = 2 * torch.rand(count, 3).numpy() - 1, np.arange(points + 1) / points
    basis = [(2 * k + 1) ** 0.5 * np.polynomial.Legendre.basis(k, (0, 1)) for k in range(3)]
    products = [[(p * q).integ(lbnd=0)(t) for q in basis] for p in basis]
    integrals = np.einsum("ni,nj,ijt->nt", coefficients, coefficients, np.array(products))
    arrays = {
        "coefficients": coefficients,
        "function": coefficients[:, None] @ np.array([p(t[:-1]) for p in basis]),
        "total": integrals[:, -1:],
        "running": integrals[:, None, :-1],
    }
    return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}


def _trained(model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for rows in torch.randint(len(x), (_STEPS, 64)):
        optimizer.zero_grad()
        (model(x[rows]) - y[rows]).norm().backward()
        optimizer.step()
        schedule.step()
    return model

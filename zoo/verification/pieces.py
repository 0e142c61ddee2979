"""Checks of continuous hidden layers (Le Roux and Bengio, 2007), against integrals in NumPy."""

from itertools import product

import numpy as np
import torch
from scipy.integrate import quad_vec
from torch import Tensor

from zoo.layers import ContinuousHidden, Prior
from zoo.layers.continuous_hidden import PieceKind
from zoo.report.pictures.canvas import label_log_axis
from zoo.verification.drawing import THEORY, legend, logarithmic, side_by_side
from zoo.verification.findings import Evidence, Finding

_ROUNDING = 1e-12  # of sums of under a thousand float64 terms


@torch.no_grad()
def finite() -> Evidence:
    """sum_i a_i tanh(W_i.x) is the integral of a step function with pieces of length |a_i| / alpha.

    A negative a_i flips its W_i. The other direction is `to_finite`.
    """
    x = torch.linspace(-3, 3, 41).double()[:, None]
    rows, lengths = 2 * torch.randn(6, 2).double(), torch.randint(1, 9, (6,))
    signs, alpha, cells = torch.tensor([1, -1]).repeat(3), 3.0, int(lengths.sum())
    masses = alpha * (signs * lengths).numpy() / cells
    network = np.tanh(x.numpy() * rows[:, 0].numpy() + rows[:, 1].numpy()) @ masses
    steps = (signs[:, None] * rows).repeat_interleave(lengths, dim=0)
    layer = ContinuousHidden(1, 1, cells, lambda z: steps[(z[:, 0] * cells).long()])
    integral = _with_density(layer, alpha)(x)[:, 0].numpy()

    gaps = []
    for activation, parameterization in product(("tanh", "relu"), ("standard", "ntk")):
        prior, inputs = Prior(parameterization, 1.5, 0.5), torch.randn(64, 5).double()  # type: ignore[arg-type]
        layer = ContinuousHidden(5, 3, 32, "constant", activation, prior=prior).double()  # type: ignore[arg-type]
        gaps += [pieces(inputs) - layer.to_finite()(inputs) for pieces in (layer, layer.refine(3))]
    findings = [
        Finding("steps against their network", np.abs(integral - network).max(), 0, _ROUNDING),
        Finding("layers against to_finite()", torch.cat(gaps).abs().max().item(), 0, _ROUNDING),
    ]

    figure, (left, right) = side_by_side(2)
    for column, name in zip(steps.T, ("W(z)", "b(z)"), strict=True):
        left.stairs(column, np.linspace(0, 1, cells + 1), baseline=None, label=name, linewidth=1.5)
    left.set(xlabel="position z", ylabel="weight")
    right.plot(x, integral, "o", markersize=4, label="continuous network")
    right.plot(x, network, label="finite network", **THEORY)
    right.set(xlabel="input x", ylabel="output")
    legend(left)
    legend(right)
    caption = (
        "Six tanh units as one weight function, whose steps are as long as their output weights, "
        "and the outputs of both. The figures are largest differences, and may only be rounding."
    )
    return Evidence(findings, figure, caption)


@torch.no_grad()
def bound() -> Evidence:
    """|f_W(x) - f_V(x)| <= 2 alpha * integral of tanh|(W(z) - V(z)).x| dz."""
    alpha, pieces, z = 1.5, 4, (np.arange(2048) + 0.5) / 2048

    def gap_and_bound(w: Tensor, v: Tensor, x: Tensor) -> np.ndarray:
        gap = _pieces("affine", w, alpha)(x) - _pieces("affine", v, alpha)(x)
        along = [np.interp(z, np.linspace(0, 1, pieces + 1), u) for u in (x @ (w - v).T).numpy()]
        return np.stack([gap[:, 0].abs().numpy(), 2 * alpha * np.tanh(np.abs(along)).mean(1)])

    pairs = []
    for distance in np.geomspace(1e-4, 30, 200):
        w, step = torch.randn(2, pieces + 1, 3).double()
        pairs.append(gap_and_bound(w - distance * step, w + distance * step, w.new(8, 3).normal_()))
    gaps, bounds = np.concatenate(pairs, axis=1)
    # Opposite weights that saturate every unit move the output from -alpha to alpha.
    w = 20 + torch.rand(pieces + 1, 1).double()
    (reached,), (limit,) = gap_and_bound(w, -w, w.new_ones(1, 1))
    findings = [
        Finding("largest gap over its bound", (gaps / bounds).max(), 1, 1 / len(z), one_sided=True),
        Finding("the same, at opposite large weights", reached / limit, 1, _ROUNDING),
    ]

    figure, (ax,) = side_by_side(1)
    ax.loglog(bounds, gaps, ".", markersize=2, label=f"{len(gaps):,} random cases")
    ax.plot(limit, reached, "o", label="opposite large weights")
    ax.plot(*[[bounds.min(), limit]] * 2, label="the bound", **THEORY)
    ax.set(xlabel="2α ∫ tanh|(W − V)·x| dz", ylabel="gap between the outputs")  # noqa: RUF001
    label_log_axis(ax.xaxis)
    label_log_axis(ax.yaxis)
    legend(ax)
    caption = (
        "Pairs of layers of affine pieces, from nearly equal to unrelated. No point may lie above "
        f"the line. The bound is a sum over {len(z):,} cells, and may be off by one of them."
    )
    return Evidence(findings, figure, caption)


@torch.no_grad()
def rates() -> Evidence:
    """The errors of h pieces, against the first term of each one's expansion (Euler-Maclaurin).

    With u(z) = W(z).x and F = tanh(u), those are (F(0) - F(1)) / 2h for left ends,
    (F'(0) - F'(1)) / 24h^2 for midpoints, and the integral of tanh'(u) u'' / 12h^2 for affine ones.
    """
    frequencies, phases = np.array([2.0, 3.0, 5.0]), torch.randn(3).numpy()
    x, sizes = torch.randn(64, 3).double(), [4, 16, 64, 256, 1024]

    def weight(z: np.ndarray | float, derivative: int = 0) -> np.ndarray:
        angles = np.multiply.outer(z, frequencies) + phases + derivative * np.pi / 2
        return frequencies**derivative * np.sin(angles)

    def u(z: float, derivative: int = 0) -> np.ndarray:
        return x.numpy() @ weight(z, derivative)

    def through_tanh(z: float, derivative: int) -> np.ndarray:
        return u(z, derivative) / np.cosh(u(z)) ** 2

    exact = quad_vec(lambda z: np.tanh(u(z)), 0, 1, epsrel=1e-13)[0]
    curvature = quad_vec(lambda z: through_tanh(z, 2), 0, 1)[0]
    rules: dict[str, tuple[PieceKind, float, int, np.ndarray]] = {
        "constant, left ends": ("constant", 0, -1, (np.tanh(u(0)) - np.tanh(u(1))) / 2),
        "constant, midpoints": (
            "constant",
            0.5,
            -2,
            (through_tanh(0, 1) - through_tanh(1, 1)) / 24,
        ),
        "affine": ("affine", 0, -2, curvature / 12),
    }
    # The next term is smaller by the phase that W turns through on one piece, or by its square.
    tolerance = 4 * frequencies.max() / sizes[-1]
    figure, (ax,) = side_by_side(1)
    findings = []
    for name, (kind, offset, power, first_term) in rules.items():
        errors = []
        for h in sizes:
            knots = weight((np.arange(h + (kind == "affine")) + offset) / h)
            errors.append(_rms(_pieces(kind, torch.from_numpy(knots))(x)[:, 0].numpy() - exact))
        predicted = _rms(first_term) * np.array(sizes, float) ** power
        slope = np.log(errors[-1] / errors[-2]) / np.log(sizes[-1] / sizes[-2])
        findings += [
            Finding(f"{name}: slope", slope, power, tolerance),
            Finding(f"{name}: error / predicted", errors[-1] / predicted[-1], 1, tolerance),
        ]
        ax.plot(sizes, errors, "o", markersize=4, label=f"{name}: slope {power}")
        ax.plot(sizes, predicted, label="predicted, with nothing fitted", **THEORY)
    logarithmic(ax, sizes, "pieces", "RMS error of the output")
    ax.set_ylim(bottom=1e-9)  # room for the legend
    legend(ax, "lower left")
    caption = (
        "Against adaptive quadrature of a smooth weight function. Midpoints are of the same order "
        "as affine pieces. The figures are those of the finest layers, and the tolerance allows "
        "for the expansion's next term."
    )
    return Evidence(findings, figure, caption)


def _pieces(kind: PieceKind, knots: Tensor, alpha: float = 1.0) -> ContinuousHidden:
    layer = ContinuousHidden(knots.shape[1], 1, len(knots) - (kind == "affine"), kind)
    layer = _with_density(layer, alpha)
    layer.knots.load_state_dict({"weight": knots, "bias": torch.zeros(len(knots))})
    return layer


def _with_density(layer: ContinuousHidden, alpha: float) -> ContinuousHidden:
    """In float64, with a(z) = alpha and no output bias."""
    masses = torch.full((1, layer.pieces), alpha / layer.pieces, dtype=torch.float64)
    layer.double().readout.load_state_dict({"weight": masses, "bias": torch.zeros(1)})
    return layer


def _rms(values: np.ndarray) -> float:
    return np.sqrt(np.mean(values**2))

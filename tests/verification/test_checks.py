"""Every check passes as the zoo is, and fails for an error that is planted in the zoo."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from zoo.cli import main
from zoo.inference.variance import Conditioning
from zoo.kernels.program import ops
from zoo.kernels.rules.continuous_hidden import AffinePieces
from zoo.layers import activations, continuous_hidden
from zoo.layers.functions import bases
from zoo.layers.gaussian import Gaussian
from zoo.layers.points import contraction
from zoo.models import functional_after_basis
from zoo.verification import CHECKS, pieces, process, tangent, universality
from zoo.verification.findings import Finding, slope_of
from zoo.verification.run import gather


def wrap(patch, owner, name, wrapper):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(partial(original, **kwargs), *args))


def keep(patch, module, table, key):
    """Only the case that the error touches, to save time."""
    patch.setattr(module, table, {key: getattr(module, table)[key]})


def mean_of_tanh(patch, mean):
    tanh = activations.activation_named("tanh")
    patch.setitem(activations._ACTIVATIONS, "tanh", tanh._replace(mean_between=mean))


def to_finite_forgets_the_scale(patch):
    def unscaled(_, layer):
        return torch.cat([layer.weight, layer.bias[:, None]], 1)

    wrap(patch, continuous_hidden, "_rows_of", unscaled)


def quadrature_weights_sum_to_two(patch):
    wrap(patch, continuous_hidden.ContinuousHidden, "_means_by_quadrature", lambda f, *a: 2 * f(*a))


def a_piece_is_not_divided_by_its_gap(patch):
    mean_of_tanh(patch, lambda start, end: end.cosh().log() - start.cosh().log())


def a_piece_is_a_trapezoid(patch):
    """Of the right order, so only the constant gives it away."""
    mean_of_tanh(patch, lambda start, end: (start.tanh() + end.tanh()) / 2)


def the_twin_forgets_biases(patch):
    keep(patch, process, "FAMILIES", "ReLU MLP")
    wrap(patch, ops.Affine, "__call__", lambda call, op, *a: call(replace(op, b_var=0.0), *a))


def weights_are_signs(patch):
    """The variance is right, and the tails are not."""

    def signs(reset, layer):
        reset(layer)
        layer.weight.data.sign_().mul_(layer.deviations()[0])

    keep(patch, process, "FAMILIES", "ReLU MLP")
    wrap(patch, Gaussian, "reset_parameters", signs)


def the_data_explain_too_little(patch):
    wrap(patch, Conditioning, "explained_variances", lambda explained, *a: 0.999 * explained(*a))


def affine_pieces_get_the_mlps_twin(patch):
    keep(patch, tangent, "FAMILIES", "affine tanh pieces")
    patch.setattr(AffinePieces, "__call__", lambda self, *arguments: self.dual(*arguments))


def weights_are_scaled_by_the_fan_in_not_its_root(patch):
    """The mean-field limit, in which features do move."""

    def scaled(layer):
        return layer.weight * 8 / layer.fan_in, 0.1 * layer.bias

    patch.setattr(Gaussian, "scaled", scaled)


def the_kernel_is_mirrored(patch):
    wrap(patch, contraction, "offsets", lambda f, pos, out_pos, *a: f(-pos, -out_pos, *a))


def the_fused_kernel_is_stretched(patch):
    wrap(patch, contraction, "fused", lambda fused, *a: fused(*a[:-1], 1.1 * a[-1]))


def a_machine_has_no_activation(patch):
    keep(patch, universality, "_MACHINES", "functional after basis")
    patch.setattr(functional_after_basis, "make_activation", lambda name: nn.Identity())


def quadrature_ignores_the_spacing(patch):
    keep(patch, universality, "_MACHINES", "basis after functional")
    wrap(patch, bases, "interpolant_moments", lambda f, axis, *a: f(axis, *a) * len(axis) / 32)


PLANTED = [
    ("finite", to_finite_forgets_the_scale, "layers against to_finite()"),
    ("finite", quadrature_weights_sum_to_two, "steps against their network"),
    ("bound", a_piece_is_not_divided_by_its_gap, "largest gap over its bound"),
    ("rates", a_piece_is_a_trapezoid, "affine: error / predicted"),
    ("gaussian", the_twin_forgets_biases, "ReLU MLP: covariance's error"),
    ("gaussian", weights_are_signs, "excess kurtosis at width 32"),
    ("coverage", the_data_explain_too_little, "share in the 90% interval"),
    ("ntk", affine_pieces_get_the_mlps_twin, "affine tanh pieces: slope"),
    ("drift", weights_are_scaled_by_the_fan_in_not_its_root, "the NTK's drift: slope"),
    ("convolution", the_kernel_is_mirrored, "full, not fused: slope"),
    ("convolution", the_fused_kernel_is_stretched, "full: squared error / predicted"),
    ("machines", a_machine_has_no_activation, "functional after basis: slope"),
    ("machines", quadrature_ignores_the_spacing, "basis after functional: slope"),
]


@pytest.mark.parametrize(
    ("name", "plant", "figure"), PLANTED, ids=[plant.__name__ for _, plant, _ in PLANTED]
)
def test_a_planted_error_fails(name, plant, figure, monkeypatch):
    plant(monkeypatch)
    (finding,) = [finding for finding in gather(name, 0).findings if finding.what == figure]
    assert np.isfinite(finding.measured)
    assert not finding.holds


def test_every_check_has_a_planted_error():
    assert {name for name, _, _ in PLANTED} == set(CHECKS)


def test_all_pass_into_one_page_that_needs_no_network(in_scratch, tmp_path, capsys):
    assert main(["verify"]) == 0
    assert f"{len(CHECKS)} of {len(CHECKS)} passed" in capsys.readouterr().out
    page = (tmp_path / "runs/verify.html").read_text()
    assert page.count('src="data:image/png') == len(CHECKS)
    assert re.findall(r'(?:src|srcset|href)="(?!data:)', page) == []


def test_a_failure_and_a_crash_are_reported_and_the_rest_runs(
    in_scratch, tmp_path, monkeypatch, capsys
):
    def crash(layer):
        raise RuntimeError("<broken>")

    a_piece_is_a_trapezoid(monkeypatch)
    monkeypatch.setattr(pieces.ContinuousHidden, "to_finite", crash)
    assert main(["verify", "--out", "a/b", "finite", "Rates", "bound", "bound"]) == 1
    out, page = capsys.readouterr().out, (tmp_path / "a/b/verify.html").read_text()
    assert out.endswith("FAILED: finite\nFAILED: rates\n")
    assert re.search(r"affine: error / predicted +[\d.]+ +1 +0.02 +FAILED", out)
    for text in ("1 of 3 passed", "RuntimeError: &lt;broken&gt;", "rates: failed", "bound: passed"):
        assert text in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rate"], "Did you mean 'rates'"),
        (["--out", "file"], "Choose another --out"),
        (["--seed", "-1"], "--seed must be"),
    ],
)
def test_bad_words_are_refused_before_any_check(words, message, in_scratch, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["verify", *words]) == 1
    out, error = capsys.readouterr()
    assert message in error
    assert not out


def test_the_seed_alone_sets_the_draws():
    first = gather("rates", 1).findings
    torch.manual_seed(7)
    assert gather("rates", 1).findings == first != gather("rates", 2).findings


@pytest.mark.parametrize("one_sided", [False, True])
def test_a_nan_never_holds(one_sided):
    assert not Finding("", float("nan"), 0, 1, one_sided).holds
    assert not Finding("", 0, 0, float("nan"), one_sided).holds


def test_a_slopes_tolerance_is_four_of_its_deviations():
    sizes, rng = np.array([10**4, 10**5, 10**7]), np.random.default_rng(0)
    draws = rng.lognormal(size=(400, 32, 3)) * sizes**-0.5
    slopes, tolerances = np.array([slope_of("", sizes, errors, -0.5)[1:4:2] for errors in draws]).T
    assert slopes.mean() == pytest.approx(-0.5, abs=0.01)
    assert tolerances.mean() == pytest.approx(4 * slopes.std(), rel=0.15)

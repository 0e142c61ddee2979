import cmath
import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from zoo.layers import ContinuousConv
from zoo.layers.gaussian import Prior
from zoo.layers.points import contraction

both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
both_forms = pytest.mark.parametrize("separable", [False, True], ids=["full", "separable"])


def basis(conv, offsets):
    return conv.basis(F.pad(offsets / conv.scale, (0, 1), value=1))


def by_loop(conv, x, pos, batch, out_pos, out_batch):
    """The definition, with a weight matrix for each edge."""
    mix, bias = conv.mixing()
    out = []
    for centre, cloud in zip(out_pos, out_batch, strict=True):
        near = sorted((math.dist(centre, pos[j]), j) for j in range(len(pos)) if batch[j] == cloud)
        window = [j for distance, j in near if distance <= (conv.radius or math.inf)][: conv.k]
        total = bias
        for j in window:
            offset = centre - pos[j]
            if conv.radial:
                plan = complex(*offset[:2]) * cmath.exp(-1j * math.atan2(centre[1], centre[0]))
                offset[:2] = torch.tensor([plan.real, plan.imag])
            g = torch.einsum("b,b...->...", basis(conv, offset), mix)
            if conv.separable:
                g = conv.pointwise.scaled()[0].T * g
            total = total + x[j] @ g / len(window)
        out.append(total)
    return torch.stack(out)


def gradients(out, x, conv):
    probe = torch.linspace(-1, 2, out.numel()).view(out.shape)
    return torch.autograd.grad(out, [x, *conv.parameters()], probe, materialize_grads=True)


@both_paths
@both_forms
@given(
    st.integers(0, 99),
    st.integers(1, 4),
    st.sampled_from([1, 16, 35]),
    st.sampled_from([3, 8, 20, (4, 5)]),
    st.sampled_from([{"k": 3}, {"k": 12}, {"radius": 0.5}, {"radius": 0.6, "k": 2}]),
    st.sampled_from(["standard", "ntk"]),
    st.booleans(),
)
def test_values_and_gradients_equal_a_plain_loop(
    fused, separable, seed, dim, channels, hidden, window, parameterization, radial
):
    torch.manual_seed(seed)
    conv = ContinuousConv(
        channels, 5, dim, **window, hidden=hidden, separable=separable, fused=fused,
        prior=Prior(parameterization), radial=radial and dim > 1,
    )  # fmt: skip
    x = torch.randn(12, channels, requires_grad=True)
    geometry = torch.rand(12, dim), torch.randint(2, (12,)), torch.rand(4, dim), torch.arange(4) % 3
    out, expected = conv(x, *geometry), by_loop(conv, x, *geometry)
    assert_close(out, expected)
    assert_close(gradients(out, x, conv), gradients(expected, x, conv), atol=1e-4, rtol=1e-4)


@both_forms
def test_chunks_change_nothing(separable, monkeypatch):
    conv = ContinuousConv(4, 6, separable=separable, radial=True)
    x, pos = torch.randn(300, 4, requires_grad=True), torch.rand(300, 3)
    monkeypatch.setattr(contraction, "_FUSED_CHUNK", 1)
    monkeypatch.setattr(contraction, "_PLAIN_CHUNK", 5000)
    out = conv(x, pos)
    conv.fused = False
    expected = conv(x, pos)
    assert_close(out, expected)
    assert_close(gradients(out, x, conv), gradients(expected, x, conv), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(conv(x, pos), expected)


def test_the_default_layer_is_fused(monkeypatch):
    monkeypatch.delattr(contraction, "plain")
    assert ContinuousConv(2, 3)(torch.ones(5, 2), torch.rand(5, 3)).shape == (5, 3)


@both_forms
def test_kernel_is_what_a_single_point_is_multiplied_by(separable):
    conv = ContinuousConv(2, 3, scale=0.3, separable=separable, bias=False)
    x, offsets = torch.randn(1, 2), torch.randn(6, 3)
    assert_close(conv(x, torch.zeros(1, 3), out_pos=offsets), x[0] @ conv.kernel(offsets))


@both_paths
def test_point_order_and_translation_are_ignored_even_on_a_map(fused):
    conv = ContinuousConv(3, 4, scale=0.02, fused=fused)
    x, pos, order = torch.randn(80, 3), torch.rand(80, 3).double() / 20, torch.randperm(80)
    on_map = pos[order] + torch.tensor([6e5, 5e6, 100])
    assert_close(conv(x[order], on_map), conv(x, pos)[order])


@both_paths
def test_a_radial_kernel_ignores_a_turn_about_the_sensor_and_no_shift(fused):
    conv = ContinuousConv(3, 4, fused=fused, radial=True)
    x, pos = torch.randn(80, 3), torch.randn(80, 3)
    turn = torch.tensor([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]])
    assert_close(conv(x, pos @ turn), conv(x, pos))
    assert not torch.allclose(conv(x, pos + 1), conv(x, pos), atol=0.01)


def test_a_radial_kernel_takes_half_precision_far_from_the_sensor():
    conv, x = ContinuousConv(3, 4, radial=True, fused=False, radius=9), torch.randn(20, 3)
    pos = (torch.randn(20, 3) + 200).half()
    assert_close(conv(x, pos), conv(x, pos.float()), atol=0.01, rtol=0.01)


def test_a_radial_kernel_faces_along_x_above_the_sensor():
    conv, x = ContinuousConv(3, 4, radial=True), torch.randn(20, 3)
    pos, above = torch.randn(20, 3), torch.tensor([[0.0, 0, 1]], requires_grad=True)
    out = conv(x, pos, out_pos=above)
    assert torch.autograd.grad(out.sum(), above)[0].isfinite().all()
    conv.radial = False
    assert_close(out, conv(x, pos, out_pos=above))


@both_paths
def test_equals_conv2d_on_a_grid(fused):
    conv2d, image = nn.Conv2d(2, 3, 3), torch.randn(2, 6, 7)
    conv = ContinuousConv(2, 3, dim=2, radius=1.5, hidden=64, fused=fused)
    steps = torch.tensor([1.0, 0.0, -1.0])
    with torch.no_grad():
        # The kernel that passes through Conv2d's nine taps, times nine for the mean.
        values = basis(conv, torch.cartesian_prod(steps, steps))
        taps = 9 * conv2d.weight.permute(2, 3, 1, 0).reshape(9, -1)
        conv.mix.weight.copy_((torch.linalg.pinv(values) @ taps).view(-1, 3))
        conv.mix.bias.copy_(conv2d.bias)
    pixels = torch.cartesian_prod(torch.arange(6.0), torch.arange(7.0))
    out = conv(image.flatten(1).T, pixels).T.reshape(3, 6, 7)
    assert_close(out[:, 1:-1, 1:-1], conv2d(image), atol=1e-4, rtol=0)


@both_paths
def test_no_two_clouds_mix_not_even_through_a_nan(fused):
    conv = ContinuousConv(2, 3, fused=fused)
    x, pos = torch.randn(43, 2), torch.rand(43, 3)
    batch = torch.tensor([0] * 20 + [1] * 3 + [2] * 20)
    x[batch != 1] = math.nan
    assert_close(conv(x, pos, batch)[20:23], conv(x[20:23], pos[20:23]))


@both_paths
def test_duplicates_an_empty_window_and_no_points(fused):
    conv = ContinuousConv(2, 3, radius=0.1, fused=fused)
    x, pos = torch.randn(40, 2, requires_grad=True), torch.zeros(40, 3)
    out = conv(x, pos, out_pos=torch.tensor([[0.0, 0, 0], [9, 9, 9]]))
    assert_close(out[:1], conv(x.mean(0, keepdim=True), pos[:1]))
    assert torch.equal(out[1], conv.mix.bias)
    assert all(gradient.isfinite().all() for gradient in gradients(out, x, conv))
    assert conv(x[:0], pos[:0]).shape == (0, 3)
    assert torch.equal(conv(x[:0], pos[:0], out_pos=pos[:1])[0], conv.mix.bias)


def test_gradients_reach_the_positions():
    conv = ContinuousConv(2, 2, k=4, activation=nn.Tanh).double()
    inputs = [torch.rand(n, c).double().requires_grad_() for n, c in [(6, 2), (6, 3), (2, 3)]]
    assert torch.autograd.gradcheck(lambda x, pos, to: conv(x, pos, out_pos=to), inputs)


def test_the_fused_path_has_second_derivatives():
    conv, x, pos = ContinuousConv(2, 3), torch.randn(9, 2, requires_grad=True), torch.rand(9, 3)

    def penalty_gradients():
        (slope,) = torch.autograd.grad(conv(x, pos).square().sum(), x, create_graph=True)
        return gradients(slope, x, conv)

    fused = penalty_gradients()
    conv.fused = False
    assert_close(fused, penalty_gradients(), atol=1e-4, rtol=1e-4)


def test_works_under_torch_func():
    conv, x, pos = ContinuousConv(2, 3), torch.randn(9, 2), torch.rand(9, 3)
    batch = torch.arange(9) // 5
    expected = torch.autograd.functional.jacobian(lambda x: conv(x, pos, batch), x)
    assert_close(torch.func.jacrev(lambda x: conv(x, pos, batch))(x), expected)


@both_paths
def test_works_under_autocast(fused):
    conv, x, pos = ContinuousConv(4, 3, fused=fused), torch.randn(30, 4), torch.rand(30, 3)
    with torch.autocast("cpu"):
        out = conv(x.bfloat16(), pos)
    out.sum().backward()
    assert_close(out, conv(x, pos), atol=0.03, rtol=0.03)


def test_the_output_has_the_covariance_of_the_twin():
    """K' = mean(kappa K) over both windows, with kappa the kernel MLP's arc-cosine kernel."""
    x, pos = torch.randn(5, 3), torch.rand(5, 2)
    prior = Prior(w_std=1.5, b_std=0.3)
    layers = [ContinuousConv(3, 200, 2, k=5, hidden=200, prior=prior) for _ in range(40)]
    out = torch.cat([conv(x, pos) for conv in layers], 1)
    offsets = (pos[:, None] - pos).flatten(0, 1)
    first = 1.5**2 * (offsets @ offsets.T + 1) / 3
    sizes = first.diag().sqrt().outer(first.diag().sqrt())
    angle = (first / sizes).clamp(-1, 1).acos()
    kappa = 1.5**2 * (sizes * angle.sin() + (math.pi - angle) * first) / (2 * math.pi)
    expected = torch.einsum("ijkl,jl->ik", kappa.view(5, 5, 5, 5), x @ x.T / 3) / 25 + 0.3**2
    assert (out @ out.T / out.shape[1] - expected).norm() < 0.06 * expected.norm()


def test_equals_nnconv_and_fits_into_a_pyg_model():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import NNConv, global_mean_pool

    conv = ContinuousConv(3, 4, k=5)
    data = Batch.from_data_list([Data(x=torch.randn(n, 3), pos=torch.rand(n, 3)) for n in (9, 6)])
    last = nn.Linear(16, 12, bias=False)
    peer = NNConv(3, 4, nn.Sequential(copy.deepcopy(conv.basis), last), "mean", root_weight=False)
    peer.nn[0].load_state_dict(conv.basis.state_dict())
    last.weight.data, peer.bias.data = conv.mix.weight.view(16, 12).T, conv.mix.bias
    source, target = conv.windows(data.pos, data.batch).flatten(), torch.arange(75) // 5
    offsets = F.pad(data.pos[target] - data.pos[source], (0, 1), value=1)
    expected = peer(data.x, torch.stack([source, target]), offsets)
    out = conv(data.x, data.pos, data.batch)
    assert_close(out, expected)
    F.cross_entropy(global_mean_pool(out, data.batch), torch.arange(2)).backward()
    assert all(parameter.grad.any() for parameter in conv.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": None}, "For bare points, pass ones"),
        ({"x": torch.zeros(4, 2)}, r"x must be \[5 points, 2 channels\]"),
        ({"pos": torch.zeros(5, 2)}, r"pos must be \[points, 3\]"),
        ({"neighbours": torch.zeros(2, 9).long()}, r"neighbours must be \[5 outputs"),
        ({"neighbours": torch.zeros(5, 2)}, "must hold integers"),
        ({"neighbours": torch.full((5, 2), 5)}, "names row 5"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ContinuousConv(2, 3)(**{"x": torch.zeros(5, 2), "pos": torch.zeros(5, 3)} | arguments)


@pytest.mark.parametrize("option", [{"hidden": ()}, {"scale": 0}, {"radius": -1}, {"dim": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ContinuousConv(2, 3, **option)

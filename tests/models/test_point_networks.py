import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from zoo.layers import ContinuousConv
from zoo.layers.gaussian import Gaussian, GaussianLinear
from zoo.layers.points.blocks import Gather, MeanPool
from zoo.layers.points.pyramid import Builder, Geometry
from zoo.models.registry import create_model

SMALL = {
    "pccn": {"points": (24, 8), "blocks": (0, 1), "k": 6},
    "pccn-segmentation": {"voxels": (0.15, 0.4), "k": 6},
    "pccn-flow": {"voxels": (0.15, 0.4), "k": 6, "fit_points": 40},
}
every_network = pytest.mark.parametrize("name", SMALL)


def small(name, **options):
    sizes = {"in_channels": 2, "out_features": 3, "width": 8}
    return create_model(name, **sizes | SMALL[name] | options).eval()


def cloud(points, dim=3):
    pos = torch.rand(points, dim)
    return Data(
        pos=pos,
        x=torch.randn(points, 2),
        next_pos=torch.cat([pos, pos[[0, -1]]]) + 0.02 * torch.rand(points + 2, dim),
        next_x=torch.randn(points + 2, 2),
    )


def collate(clouds):
    return Batch.from_data_list(clouds, follow_batch=["next_pos"])


def close(a, b):
    assert_close(a, b, atol=2e-4, rtol=1e-4)


@every_network
def test_a_batch_gives_what_its_clouds_give_alone_with_or_without_the_transform(name, monkeypatch):
    model, clouds = small(name), [cloud(70), cloud(3), cloud(1), cloud(40)]
    alone = torch.cat([model(one) for one in clouds])
    assert alone.shape == (4 if name == "pccn" else 114, 3)
    close(model(collate(clouds)), alone)
    transform = pickle.loads(pickle.dumps(model.transform))
    prepared = collate([transform(one) for one in clouds])
    assert "pyramid" not in clouds[0]
    monkeypatch.delattr(Builder, "tables")
    close(model(prepared), alone)
    close(model(prepared[0]), alone[: 1 if name == "pccn" else 70])


@every_network
def test_a_pyramid_that_no_longer_fits_is_built_again(name):
    model, data = small(name), cloud(60)
    close(model(small(name, k=3).transform(data)), model(data))
    prepared = model.transform(data)
    prepared.pos[:, 0] *= 2  # in place, so in `data` too
    close(model(prepared), model(data))


@every_network
def test_point_order_and_translation_are_ignored_even_on_a_map(name):
    model, data, order = small(name), cloud(90), torch.randperm(90)
    origin = torch.tensor([6e5, 5.4e6, 120], dtype=torch.float64)  # whole cells of 0.15 and 0.4
    on_map = Data(
        pos=data.pos[order] + origin,
        x=data.x[order],
        next_pos=data.next_pos.flip(0) + origin,
        next_x=data.next_x.flip(0),
    )
    close(model(on_map), model(data) if name == "pccn" else model(data)[order])


@every_network
@pytest.mark.parametrize("norm", ["batch", "layer"])
@pytest.mark.parametrize("points", [1, 30])
def test_trains_on_one_sample_of_duplicates_without_features(name, norm, points):
    model = small(name, in_channels=0, norm=norm).train()
    out = model(collate([Data(pos=torch.ones(points, 3), next_pos=torch.ones(points, 3))]))
    out.square().sum().backward()
    assert out.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_network
def test_works_in_double_precision_and_under_autocast(name):
    model, data = small(name), collate([cloud(60), cloud(50)])
    expected = model(data)
    with torch.autocast("cpu"):
        assert_close(model(data).float(), expected, atol=0.1, rtol=0.1)
    close(model.double()(data).float(), expected)


@pytest.mark.parametrize("name", ["pccn", "pccn-segmentation"])
@pytest.mark.parametrize("dim", [1, 2, 4])
def test_other_dimensions_and_the_separable_form(name, dim):
    out = small(name, dim=dim, separable=True)(cloud(30, dim))
    assert out.shape == (1 if name == "pccn" else 30, 3)


@pytest.mark.parametrize(
    ("name", "options"), [("pccn", {"pooling": "mean"}), ("pccn-segmentation", {})]
)
def test_the_form_with_a_twin_traces_to_layers_that_have_one(name, options):
    leaves = Geometry, ContinuousConv, GaussianLinear, MeanPool, Gather, nn.LayerNorm, nn.ReLU

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, leaves)

    model, data = small(name, norm="plain-layer", dropout=0, **options), cloud(40)
    graph = Tracer().trace(model)
    functions = {node.target.__name__ for node in graph.nodes if node.op == "call_function"}
    assert functions == {"getattr", "getitem", "add"}
    assert not [node for node in graph.nodes if node.op in ("call_method", "get_attr")]
    assert torch.equal(fx.GraphModule(model, graph)(data), model(data))
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    assert all(isinstance(module, Gaussian) for module in owners)


@every_network
def test_muon_takes_every_parameter_and_each_has_a_gradient(name):
    model = small(name, norm="plain-layer")
    model(cloud(50)).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    torch.optim.Muon(model.parameters()).step()


@pytest.mark.parametrize("name", ["pccn", "pccn-segmentation"])
def test_torch_func_gives_the_gradients_of_autograd(name):
    model, data = small(name), collate([cloud(20), cloud(30)])
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, (data,)).sum())(weights)
    expected = torch.autograd.grad(model(data).sum(), list(weights.values()))
    assert_close(tuple(found.values()), expected, atol=1e-3, rtol=1e-3)


def sphere_or_cube(label):
    pos = torch.randn(100, 3)
    pos = pos / pos.norm(p=math.inf if label else 2, dim=1, keepdim=True)
    return Data(pos=pos, y=torch.tensor([label]))


def plane_and_pole(_):
    y = torch.arange(120) // 90
    pos = torch.rand(120, 3) * torch.tensor([[1.0, 1, 0], [0, 0, 1]])[y]
    return Data(pos=pos + y[:, None] * torch.rand(3), y=y)


@pytest.mark.parametrize(
    ("name", "draw"), [("pccn", sphere_or_cube), ("pccn-segmentation", plane_and_pole)]
)
def test_learns_from_geometry_alone(name, draw):
    model = small(name, in_channels=0).train()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(50):
        batch = collate([draw(i % 2) for i in range(8)])
        optimiser.zero_grad()
        F.cross_entropy(model(batch), batch.y).backward()
        optimiser.step()
    unseen = collate([draw(i % 2) for i in range(30)])
    assert (model.eval()(unseen).argmax(1) == unseen.y).float().mean() > 0.9


def room(points):
    """Fresh points on the walls, floor and ceiling of a room of 20 by 16 by 6 metres."""
    pos = torch.randn(points, 3)
    return pos / pos.abs().amax(1, keepdim=True) * torch.tensor([10, 8, 3])


def test_a_radial_network_ignores_a_turn_that_maps_its_grids_onto_themselves(monkeypatch):
    monkeypatch.setattr("zoo.layers.points.grid.PHASE", 0.5)
    pos, x = torch.rand(300, 3) - 0.5, torch.randn(300, 2)
    turned = Data(pos=pos[:, [1, 0, 2]] * torch.tensor([-1, 1, 1]), x=x)
    for radial in True, False:
        model = small("pccn-segmentation", point_head=True, radial=radial)
        assert torch.allclose(model(turned), model(Data(pos=pos, x=x)), atol=1e-3) == radial


def test_flow_is_the_position_in_the_second_frame_minus_that_in_the_first():
    def move(pos):
        cos, sin = math.cos(0.05), math.sin(0.05)
        turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        return pos @ turn.T + torch.tensor([1.2, -0.5, 0.2])

    data = Data(pos=room(4000), next_pos=move(room(3500)))
    flow = create_model("pccn-flow", in_channels=0, residual=False)(data)
    assert (flow - (move(data.pos) - data.pos)).norm(dim=1).mean() < 0.03


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, r"x must be \[9 points, 2 features\]"),
        ({"next_x": torch.full((11, 2), math.nan)}, "next_x has 11 points with a feature that is"),
        ({"pos": torch.zeros(9, 2)}, r"pos must be \[points, 3\]"),
        ({"pos": torch.full((9, 3), math.nan)}, "9 points that are NaN"),
        ({"next_pos": None}, "that has next_pos"),
        ({"next_pos": torch.zeros(0, 3)}, "no points in next_pos"),
        ({"batch": torch.arange(9) % 2}, "batch must be sorted"),
        ({"batch": torch.arange(9) // 5}, "follow_batch"),
    ],
)
def test_bad_input_is_named(change, message):
    data = Data(**cloud(9).to_dict() | change)
    with pytest.raises(ValueError, match=message):
        small("pccn-flow")(data)


def test_a_batch_that_does_not_follow_the_second_scan_is_refused():
    with pytest.raises(ValueError, match=r"follow_batch=\['next_pos'\]"):
        small("pccn-flow")(Batch.from_data_list([cloud(5), cloud(6)]))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("pccn", {"points": (8, 24)}),
        ("pccn", {"blocks": (1,)}),
        ("pccn", {"pooling": "max"}),
        ("pccn", {"norm": "group"}),
        ("pccn-segmentation", {"voxels": (1, 0.5)}),
        ("pccn-segmentation", {"in_channels": -1}),
        ("pccn-segmentation", {"radial": True, "anchor": "corner"}),
        ("pccn-segmentation", {"radial": True, "dim": 1}),
        ("pccn-flow", {"dim": 2}),
    ],
)
def test_bad_options_are_named(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        small(name, **option)


def test_importing_the_models_loads_neither_pyg_nor_numba():
    code = "import sys, zoo.models; sys.exit(bool({'torch_geometric', 'numba'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)

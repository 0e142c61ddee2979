"""Each file is run at sizes of the test's own, against the path that `zoo predict` takes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data

import zoo
from datamodules import Digits, Table, Tensors
from scripts import predict_without_torch as plain
from tests.models.shipped import tiny
from zoo import tasks
from zoo.cli import main
from zoo.data.points.scan_preparation import PairPreparation, ScanPreparation
from zoo.serving.exporting import formats
from zoo.serving.exporting.choosing import graph_of
from zoo.serving.exporting.graph import Scale
from zoo.serving.exporting.points import Scans, Shapes
from zoo.tasks.task import Bare

pytestmark = pytest.mark.usefixtures("in_scratch")
LINE = {"domain": ((-1, 3),), "depth": 0}
KITTI = {
    "is_kitti": True,
    "features": ["range", "remission"],
    "feature_mean": [0.2, 0.5],
    "feature_std": [0.1, 0.3],
    "spacing": 0.05,
}


def run(file, **inputs):
    if file.endswith(".pt2"):
        return torch.export.load(file).module()(**inputs)
    return torch.from_numpy(plain.Model(file)({k: np.asarray(v) for k, v in inputs.items()}))


def assert_near(found, expected):
    torch.testing.assert_close(found, expected.detach().float(), rtol=0, atol=1e-4)


def street(points, file=None):
    scan = torch.rand(points, 4) * torch.tensor([3, 2, 0.1, 1]) + torch.tensor([5, 0, -1.7, 0])
    if file:
        scan.numpy().tofile(file)
    return scan


@pytest.mark.parametrize("file", ["model.onnx", "new folder/model.pt2"])
def test_a_convnet_takes_pixels_of_any_number_and_size(file, capsys):
    task, data = zoo.from_recipe("digits/convnet", model={"width": 4, "depth": 2})
    zoo.save(task, "model.safetensors", data)
    assert main(["export", "model.safetensors", "--out", file]) == 0
    assert "[batch, 1, rows, columns]" in capsys.readouterr().out
    levels = torch.randint(17, (5, 1, 13, 40), dtype=torch.uint8)
    expected = task.predict(data.preparation().batch(levels, None))
    assert_near(run(file, images=levels / 16), expected)
    if file.endswith(".onnx"):
        facts = plain.Model(file).facts
    else:
        torch.export.load(file, extra_files=(extra := {"continuum-zoo": ""}))
        facts = json.loads(extra["continuum-zoo"])
    assert facts["class_names"] == list("0123456789")
    assert str(Path(zoo.__file__).parent).encode() not in Path(file).read_bytes()


def test_a_large_graph_is_delivered_with_its_weights(monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    x = torch.randn(9, 40)
    network = zoo.create_model("mlp", in_features=40, out_features=1, width=32, depth=1)
    model = zoo.TrainedModel.of(tasks.Regression(network), Tensors((x, x[:, 0])))
    assert model.export("out/large.onnx")["files"] == ["out/large.onnx", "out/large.onnx.data"]
    assert Path("out/large.onnx.data").stat().st_size >= 40 * 32 * 4
    Path("out").rename("moved")
    assert [path.name for path in Path().iterdir()] == ["moved"]
    assert_near(run("moved/large.onnx", x=x), model.task.predict((x,)))


def test_a_feature_of_points_on_a_large_offset_goes_in_as_float64():
    network = zoo.models.PCCNSegmentation(2, 2, width=4, voxels=(1,), k=4)
    task = tasks.Segmentation(network, 2).eval()
    graph = Scans(task, Scale(np.r_[1.7e9, 3], np.r_[1e-3, 0]), 2).eval()
    inputs, expected = graph.example(1, 2)
    assert (inputs["x"].dtype, graph.facts["x_type"]) == (torch.float64, "float64")
    assert graph.scale(inputs["x"]).std(0).tolist() == pytest.approx([1, 0], abs=0.3)
    assert_near(graph(**inputs), expected)


def test_a_table_goes_in_and_comes_out_in_its_own_units():
    rows = np.column_stack([1e9 + np.arange(30) ** 2, np.arange(30) % 7, np.arange(30) / 4 + 0.1])
    np.savetxt("table.csv", rows, delimiter=",", header="time,dose,level", comments="")
    data = Table("table.csv", task="regression")
    network = zoo.create_model("continuous-mlp", in_features=2, out_features=1, width=8)
    task = tasks.Regression(network, **data.description.task_arguments)
    zoo.TrainedModel.of(task, data).export("model.onnx")
    x = torch.from_numpy(rows[:, :2].copy())
    assert_near(run("model.onnx", x=x), task.predict(data.preparation().batch(x)))


def test_an_operator_takes_and_answers_on_any_grids():
    network = tiny("operator-network", **LINE, degree=3, out_basis="legendre")
    model = zoo.TrainedModel(tasks.OperatorRegression(network, [1, 2], [3, 4], 5, 2), None)
    model.export("model.onnx")
    for batch, points, queries in (1, 200, 7), (2, 3, 9), (6, 5, 300):
        values = torch.randn(batch, 2, points)
        axis, out = torch.linspace(-1, 3, points), 4 * torch.rand(queries) - 1
        found = run("model.onnx", values=values, points_0=axis, queries_0=out)
        assert_near(found, model(values, (axis,), (out,)))
    for wrong in axis + 1, axis.flip(0):
        assert run("model.onnx", values=values, points_0=wrong, queries_0=out).isnan().all()


def test_a_stepper_steps_on_padded_meshes():
    network = tiny("operator-network", **LINE, out_channels=2, basis="fourier")
    model = zoo.TrainedModel(tasks.OperatorRegression(network, history=1), None)
    facts = model.export("model.onnx", layout="scattered")
    assert list(facts["inputs"]) == ["values", "points", "weights"]
    values, points, weights = torch.randn(4, 2, 90), torch.rand(4, 90, 1), torch.rand(4, 90) / 9
    weights[0, 50:] = 0
    found = run("model.onnx", values=values, points=points, weights=weights)
    assert_near(found, model.task.rollout(values, 1, points, weights)[:, 0])


def test_a_classifier_takes_shapes_of_any_size_in_any_units():
    model = zoo.TrainedModel(tasks.Classification(tiny("pccn")), None)
    facts = model.export("model.onnx")
    for points in 5, 300:
        pos, x = 40 * torch.rand(points, 3) + 100, torch.randn(points, 2)
        inputs = plain.shape_inputs(pos.double().numpy(), x.numpy(), facts)
        found = run("model.onnx", **inputs)
        assert_near(found, model(Data(pos=pos, x=x)))


def test_a_raw_scan_gets_the_labels_of_zoo_predict_without_torch():
    known = {"label_ids": [10, 40, 70], "unlabelled_id": 0, "tile_points": None, "max_points": None}
    network = tiny("pccn-segmentation", radius=2, point_head=True, radial=True)
    task = tasks.Segmentation(network, class_names=["car", "road", "vegetation"])
    model = zoo.TrainedModel(task, ScanPreparation(**KITTI, **known))
    street(3000, "scan.bin")
    head, seen = task.model.head[1], []
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].mean(0))):
        model.predict("scan.bin")
    # Blind to the mean feature, an untrained head gives every class to some points.
    head.weight.data -= torch.outer(head.weight.data @ seen[0], seen[0]) / seen[0].square().sum()
    model.export("model.onnx")
    blocked = "import runpy, sys; sys.modules['torch'] = sys.modules['zoo'] = None; "
    script = f"runpy.run_path({plain.__file__!r}, run_name='__main__')"
    words = ["model.onnx", "scan.bin", "--out", "plain.label"]
    subprocess.run([sys.executable, "-c", blocked + script, *words], check=True)
    expected = model.predict("scan.bin")["label_id"].to_numpy()
    assert len(set(expected)) > 1
    assert np.array_equal(np.fromfile("plain.label", "<u4"), expected)


def traced(model, layout=None):
    """Without a file, which takes most of the time."""
    graph = graph_of(model, layout).eval()
    with torch.no_grad():
        return graph, formats.traced(graph, graph.example(3, 11).inputs).module()


def test_motion_searches_within_its_graph():
    network = tiny("pccn-flow", voxels=(0.3,), iterations=1)
    model = zoo.TrainedModel(tasks.Flow(network), PairPreparation(**KITTI))
    graph, module = traced(model)
    street(900, "first.bin"), street(700, "next.bin")
    facts = graph.facts | {"preparation": KITTI}
    inputs = plain.kitti_inputs("first.bin", facts) | plain.kitti_inputs("next.bin", facts, "next_")
    inputs = {name: torch.from_numpy(inputs[name]) for name in graph.inputs}
    pair = Data(**{name: inputs[name] for name in ("pos", "x", "next_pos", "next_x")})
    assert_near(module(**inputs), model(pair))


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("mlp", {}, None),
        ("rnn", {}, None),
        ("functional-after-basis", {"basis": "mlp"}, None),
        ("functional-after-operator", {"domain": ((0, 1),), "basis": "mlp", "degree": 0}, None),
        ("operator-after-operator", {"domain": ((0, 1),), "degree": 0}, "scattered"),
        ("basis-after-functional", {}, "weighted-grid"),
    ],
)
def test_the_other_architectures_keep_their_sizes_free(name, options, layout):
    graph, module = traced(zoo.TrainedModel(Bare(tiny(name, **options)), None), layout)
    inputs, expected = graph.example(5, 20)
    assert_near(module(**inputs), expected)


class Own(nn.Linear):
    fault = ""

    def forward(self, x):
        y = super().forward(x)
        if self.fault == "len":
            return y.view(len(x), -1)
        if self.fault == "branches":
            return y if x.shape[0] < 100 else -y
        if self.fault == "clamps" and torch.compiler.is_exporting():
            return y.clamp(-20, 20)
        return y + 0.01 * (self.fault == "differs" and torch.compiler.is_exporting())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("len", r"x.shape\[0\]"),
        ("differs", "is off"),
        ("branches", "up to 99"),
        ("clamps", "30 times as far"),
    ],
)
def test_a_file_that_fails_its_check_is_not_written(fault, reason):
    data = Tensors((torch.randn(20, 3), torch.arange(20) % 2), view="vector")
    model = zoo.TrainedModel.of(tasks.Classification(Own(3, 2)), data)
    model.export("model.pt2")
    before, model.model.fault = Path("model.pt2").read_bytes(), fault
    with pytest.raises(ValueError, match=f"Own cannot be exported.*{reason}"):
        model.export("model.pt2")
    assert Path("model.pt2").read_bytes() == before


def test_an_archive_takes_images_that_pooling_shrinks_to_one_pixel():
    task, data = zoo.from_recipe("digits/convnet", model={"width": 2, "depth": 4, "pool_every": 1})
    zoo.TrainedModel.of(task, data).export("model.pt2")
    levels = torch.randint(17, (2, 1, 8, 8), dtype=torch.uint8)
    expected = task.predict(data.preparation().batch(levels, None))
    assert_near(run("model.pt2", images=levels / 16), expected)


def test_an_offset_of_the_targets_hides_no_error():
    x, network = torch.randn(20, 3), Own(3, 1)
    network.fault = "differs"
    task = tasks.Regression(network, target_mean=1.7e9, target_std=1)
    with pytest.raises(ValueError, match="is off"):
        zoo.TrainedModel.of(task, Tensors((x, x[:, 0]))).export("model.pt2")


def test_values_far_from_the_training_datas_do_not_overflow():
    x = torch.randn(9, 3)
    hidden = zoo.create_model(
        "continuous-mlp", in_features=3, out_features=1, width=8, activation="tanh"
    )
    task = tasks.Regression(nn.Sequential(nn.LogSigmoid(), hidden))
    zoo.TrainedModel.of(task, Tensors((x, x[:, 0]))).export("model.onnx")
    torch.testing.assert_close(
        run("model.onnx", x=300 * x), task(300 * x).float(), atol=1e-3, rtol=0
    )


def test_a_float64_operator_keeps_the_digits_of_its_offsets():
    network = tiny("operator-network", **LINE)
    task = tasks.OperatorRegression(network, 1.7e9 + 0.5, 1, 1e8 + 0.25, 1).double()
    graph = graph_of(zoo.TrainedModel(task, None), None)
    inputs, found = graph.example(2, 9)
    expected = task(inputs["values"], (inputs["points_0"],), (inputs["queries_0"],))
    assert_near((found - expected).float(), torch.zeros_like(found))


def test_shapes_are_scaled_as_their_data_was_whatever_the_network_does():
    task = tasks.Classification(tiny("pccn", normalize=False)).eval()
    graph = Shapes(task, Scale(), 3, in_unit_ball=True).eval()
    inputs, expected = graph.example(2, 12)
    assert_near(graph(**inputs | {"pos": 40 * inputs["pos"] + 7}), expected)


@pytest.mark.parametrize("own_frame", [False, True])
def test_the_graph_of_a_robust_classifier_places_a_shape_as_the_network_does(own_frame):
    task = tasks.Classification(tiny("pccn", robust=True, own_frame=own_frame)).eval()
    graph = Shapes(task, Scale(), 3).eval()
    inputs, expected = graph.example(2, 12)
    assert_near(graph(**inputs | {"pos": 40 * inputs["pos"] + 7}), expected)
    if not own_frame:  # whose sample is another, though as good
        pos, x = torch.cat([torch.rand(300, 3), 9 * torch.eye(3)]), torch.randn(303, 2)
        rows = plain.shape_inputs(pos.double().numpy(), x.numpy(), graph.facts)
        found = graph(**{name: torch.from_numpy(rows[name]) for name in graph.inputs})
        assert_near(found, task(Data(pos=pos, x=x)))


def test_refusals_give_their_reasons():
    model = zoo.TrainedModel(Bare(tiny("mlp")), None)
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        model.export("model.pt")
    with pytest.raises(ValueError, match="layout is for"):
        model.export("model.pt2", "grid")
    with pytest.raises(ValueError, match="shape of its input"):
        zoo.TrainedModel(Bare(Own(3, 2)), None).export("model.pt2")
    task, data = tasks.Classification(tiny("mlp", in_features=64, out_features=10)), Digits()
    twin = zoo.KernelRegressor(zoo.infinite_width(task.model))
    twin.fit(torch.randn(9, 64), torch.randn(9, 10))
    with pytest.raises(ValueError, match="A twin has no graph"):
        zoo.TrainedModel.of(zoo.serving.twin.with_twin(task, twin), data).export("model.pt2")
    assert not list(Path().iterdir())

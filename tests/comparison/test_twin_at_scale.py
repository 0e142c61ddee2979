import json
import shutil

import pytest
import torch
from matplotlib.axes import Axes
from torch import nn

import zoo
from tests.kernels import test_point_twins as points
from zoo.inference import predictor
from zoo.inference.solvers import SolverOptions, Workload, gram
from zoo.kernels.tracing import trace_check as faithful
from zoo.kernels.tracing.recording import Recording

pytestmark = pytest.mark.filterwarnings("ignore")

FEW = {"predictors": ["ntk"], "data.max_train_samples": 40, "data.max_test_samples": 20}


def compare(recipe="digits/continuous-mlp", out=None, **twin):
    options = FEW | {f"twin.{key}": value for key, value in twin.items()}
    return zoo.compare(recipe, out=out, **options).iloc[0]


@pytest.mark.parametrize("recipe", ["digits/continuous-mlp", "antiderivative/operator"])
def test_a_store_changes_no_score_and_a_second_run_says_what_it_reused(recipe, tmp_path):
    held, stored, again = (compare(recipe, store=s) for s in (None, str(tmp_path), str(tmp_path)))
    for key in ("train", "val", "test", "ridge"):
        assert stored[key] == again[key] == pytest.approx(held[key], rel=1e-3)
    assert ("reused" in stored, again["reused"]) == (False, 1)


def test_a_long_job_has_a_store_without_being_asked(tmp_path, monkeypatch):
    compare(out=tmp_path / "short")
    monkeypatch.setattr(predictor, "_LONG_SECONDS", 0)
    compare(out=tmp_path / "long")
    assert [store.parts[-3] for store in tmp_path.glob("*/*/grams")] == ["long"]


def test_nystrom_is_marked_everywhere_and_never_stands_in_for_the_exact_twin(tmp_path):
    row = compare(out=tmp_path, solver="nystrom", landmarks=10)
    assert (row["approximate"], row["landmarks"], row["label"]) == (True, 10, "NTK (nystrom)")
    assert "Nystrom" in json.dumps(json.loads((tmp_path / "results.json").read_text())["notes"])
    assert "NTK (nystrom)" in (tmp_path / "report.html").read_text()
    assert not compare(out=tmp_path, landmarks=10)["approximate"]
    assert "approximate" not in (tmp_path / "report.html").read_text()


def test_conjugate_gradients_report_their_residual():
    row = compare(solver="cg", tolerance=1e-4)
    assert (row["solver"], row["approximate"], 0 < row["residual"] <= 1e-4) == ("cg", False, True)


def test_a_twin_too_large_for_the_disk_is_refused_before_any_training(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"set twin\.store"):
        zoo.compare("digits/continuous-mlp", out=tmp_path)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_constant_nngp_is_left_out_and_the_ntk_is_kept():
    model, x = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(60, 3)
    nn.init.zeros_(model[2].weight)
    table = zoo.compare(model, (x, x[:, 0]), predictors=["ntk", "nngp"])
    assert table.predictor.tolist() == ["ntk"]
    assert table.test[0] < 0.2


def test_a_kernel_without_signal_is_refused_before_the_solve(monkeypatch):
    model, x = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(60, 3)
    nn.init.zeros_(model[2].weight)
    monkeypatch.delattr(predictor.TwinPredictor, "fit")
    with pytest.raises(zoo.NoTwinError, match="cannot tell these samples apart"):
        zoo.compare(model, (x, x[:, 0]), predictors=["nngp"])


def test_a_job_has_a_store_if_its_rows_would_not_fit_in_memory(monkeypatch):
    kernel, x = zoo.infinite_width(points.segmenter()), points.clouds(10, 10)
    twin = predictor.TwinPredictor(kernel, ["ntk"], 0, SolverOptions())
    for free, is_stored in ((32 * 40**2, False), (32 * 40**2 - 1, True)):
        monkeypatch.setattr(gram, "free_bytes", lambda _, free=free: free)
        assert twin.wants_store(Workload(kernel, ["ntk"], x, 4)) == is_stored


def test_the_outputs_for_tokens_are_not_rounded_to_integers():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Flatten(), nn.Linear(48, 1))
    x, y = torch.arange(9).view(3, 3), torch.tensor([[0.5], [-0.25], [0.75]])
    twin = predictor.TwinPredictor(zoo.infinite_width(model), ["ntk"], 0, SolverOptions())
    twin.fit([(x, y)], [])
    torch.testing.assert_close(twin.predict("ntk", x), y)


def test_a_twins_buffers_follow_its_inputs_to_their_device():
    """A comparison makes its twin before Lightning moves the model. Meta stands for a GPU."""

    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.out = nn.Buffer(torch.ones(3)), nn.Linear(3, 1)

        def forward(self, x):
            return self.out(x - self.mean)

    recording, x = Recording(Centred()), torch.empty(2, 3, dtype=torch.float64, device="meta")
    assert all(value.is_meta for value in recording.known(x).values())
    assert faithful._output(recording.model, {}, x).is_meta


def test_the_gallery_tells_approximate_twins_apart(tmp_path, monkeypatch):
    texts = []
    monkeypatch.setattr(Axes, "annotate", lambda _, text, *__, **___: texts.append(text))
    options = FEW | {"predictors": ["ntk", "nngp"], "twin.solver": "nystrom"}
    zoo.compare("digits/continuous-mlp", out=tmp_path, **options)
    assert {text.partition(":")[0] for text in texts} == {"NTK≈", "NNGP≈"}


def test_the_gallery_tells_the_matched_network_apart(tmp_path, monkeypatch):
    texts = []
    monkeypatch.setattr(Axes, "annotate", lambda _, text, *__, **___: texts.append(text))
    options = FEW | {"predictors": ["network", "ntk"], "twin.max_train_samples": 10}
    options["trainer.max_epochs"] = 1
    zoo.compare("digits/continuous-mlp", out=tmp_path, **options)
    assert {text.partition(":")[0] for text in texts} == {"matched", "NTK"}

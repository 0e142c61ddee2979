"""Studies: `--vary`, the fits that runs share, learning curves, and several processes."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from datamodules import Digits, Tensors
from tests.comparison.test_widths_and_seeds import counted
from tests.training.mishaps import zoo as command
from zoo.cli.overrides import CommandLine
from zoo.comparison.baselines.constant import Constant
from zoo.comparison.options import Options
from zoo.comparison.planning import Planner
from zoo.comparison.predictors.network import Network
from zoo.comparison.predictors.twin import Twin
from zoo.comparison.studies.folder import names_of
from zoo.comparison.variations import Subject
from zoo.inference.memo import Memo
from zoo.inference.predictor import TwinPredictor
from zoo.inference.solvers import SolverOptions
from zoo.models import MLP
from zoo.recipes import Recipe
from zoo.report.studies import Report
from zoo.training import launch, slurm

pytestmark = pytest.mark.usefixtures("in_scratch")

RECIPE = "tiny.yaml"
TINY = """
model: {class_path: MLP, width: 8, depth: 1, parameterization: ntk}
data: {class_path: Digits, max_train_samples: 60, max_test_samples: 30}
trainer: {max_epochs: 1}
"""


@pytest.fixture(autouse=True)
def quick(in_scratch, monkeypatch):
    Path(RECIPE).write_text(TINY)
    monkeypatch.setattr("zoo.report.folder.write_page", lambda *_, **__: None)
    monkeypatch.setattr("zoo.report.folder.write_tables", lambda *_: None)
    monkeypatch.setattr(Report, "write", lambda report, out: None)
    monkeypatch.setattr(Report, "print", lambda report: None)


def rows_of(folder):
    rows = json.loads(Path(folder, "results.json").read_text())["rows"]
    return {row["label"]: row for row in rows}


def states(folder):
    files = Path(folder).glob("*/variation.json")
    return {file.parent.name: json.loads(file.read_text())["state"] for file in files}


def test_a_run_is_the_plain_comparison_though_it_shares_its_fits(with_baselines, monkeypatch):
    solved, fitted = counted(monkeypatch, Twin, "fit"), counted(monkeypatch, Constant, "fit")
    vary = "--vary model.activation=relu,tanh --vary data.batch_size=16,7"
    assert command(f"compare {RECIPE} {vary} --out a") == 0
    assert (len(solved), len(fitted)) == (2, 1)

    alone = zoo.compare(RECIPE, {"batch_size": 7}, model={"activation": "tanh"})
    run = Path("a/activation=tanh,batch_size=7")
    found = rows_of(run)
    assert [row["test"] for row in found.values()] == pytest.approx(alone["test"].tolist())
    file = np.load(run / "tiny/predictions/ntk.npz")
    assert (file["predictions"].argmax(1) == file["targets"]).mean() == found["NTK"]["test"]
    assert zoo.load(run / "tiny/ntk.safetensors")
    listed = json.loads(Path("a/study.json").read_text())["vary"]
    assert listed == {"model.activation": ["relu", "tanh"], "data.batch_size": [16, 7]}


def test_a_study_goes_on_after_a_failure_and_a_signal_and_is_shared_by_an_array(
    monkeypatch, capsys
):
    words = f"compare {RECIPE} --predictors network,ntk --vary model.width=4,8 --seeds 2 --out a"
    trained, fit, solved = [], Network.fit, counted(monkeypatch, Twin, "fit")

    def fit_with_mishaps(network):
        trained.append(network._run.path.parts[1])
        if len(trained) == 1:
            raise RuntimeError("It has broken")
        if len(trained) == 3:
            signal.raise_signal(signal.SIGTERM)
        fit(network)

    monkeypatch.setattr(Network, "fit", fit_with_mishaps)
    assert command(words) == 143
    names = [f"width={width},seed={seed}" for width in (4, 8) for seed in (0, 1)]
    assert states("a") == dict(zip(names, ["failed", "finished", "started"], strict=False))

    for name, value in {"COUNT": "2", "MIN": "3", "STEP": "2"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    for task in "53":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert command(words) == 0
    assert trained[3:] == [names[3], names[0], names[2]]
    assert states("a") == dict.fromkeys(names, "finished")
    assert len(solved) == 1  # under this parameterisation, the width does not touch it

    Path("a", names[2], "results.json").write_text("{")
    assert command(words) == 0
    assert rows_of(Path("a", names[2]))
    assert len(trained) == 6

    assert command(f"{words} --task.warmup 0.5") == 1
    assert "task.warmup was 0.05 and is 0.5" in capsys.readouterr().err
    assert states("a") == dict.fromkeys(names, "finished")


def test_kernels_that_look_alike_are_not_one():
    """A deep stock network's kernel is nearly constant, and small inputs never reach ReLU6's 6."""

    def twin(depth=12, activation=torch.nn.ReLU):
        layers = [one for _ in range(depth) for one in (torch.nn.Linear(64, 64), activation())]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1))
        planner = Planner(Subject(Recipe("", {"predictors": ["ntk"]}), model, data), Options())
        return planner.try_out(Path()).twin.identity()

    data = Tensors((torch.randn(20, 64), torch.randn(20)))
    assert twin(depth=13) != twin() != twin(activation=torch.nn.ReLU6)


def test_a_monte_carlo_twin_is_known_by_settings_that_its_weights_do_not_tell():
    class Attention(torch.nn.Module):
        def __init__(self, heads):
            super().__init__()
            self.attend = torch.nn.MultiheadAttention(4, heads, batch_first=True)
            self.last = torch.nn.Linear(4, 1)

        def forward(self, x):
            x = x.view(-1, 2, 4)
            return self.last(self.attend(x, x, x)[0].mean(1))

    def twin(heads, gain=None):
        recipe = Recipe("", {"predictors": ["ntk"], "twin": {"method": "monte_carlo"}})
        model = Attention(heads)
        if gain:
            model.last.register_forward_hook(lambda module, inputs, output: gain * output)
        return Planner(Subject(recipe, model, data), Options()).try_out(Path()).twin.identity()

    data = Tensors((torch.randn(20, 8), torch.randn(20)))
    assert twin(1) == twin(1) != twin(2)
    assert twin(1) != twin(1, gain=2) == twin(1, gain=2) != twin(1, gain=3)


def test_one_draw_of_weights_does_not_pass_for_several_seeds(tmp_path):
    data = torch.randn(20, 8), torch.randn(20)
    with pytest.raises(ValueError, match="one draw of weights"):
        zoo.compare(MLP(8, 1), data, vary={"seed_everything": [0, 1]}, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_a_study_has_the_seeds_and_splits_of_the_plain_comparison():
    options = {"seeds": 2, "splits": 2, "predictors": ["network"], "data": {"val_fraction": 0}}
    alone, study = zoo.compare(RECIPE, **options), zoo.compare(RECIPE, vary={}, **options)
    for column in "train", "test", "test_stderr":
        assert study[column].tolist() == pytest.approx(alone[column].tolist())


def test_a_network_is_not_taken_from_before_its_code_has_changed(monkeypatch):
    code = "import torch\nclass Net(torch.nn.Linear):\n    view = 'vector'\n"
    code += "    def __init__(self, in_features, out_features):\n"
    code += "        super().__init__(in_features, out_features)\n"
    trained = counted(monkeypatch, zoo.tasks.Classification, "on_fit_start")
    for ridge in 1, 2:
        Path("edited.py").write_text(f"{code}        self.weight.data *= {ridge}\n")
        words = f"--model edited.Net --predictors network --vary twin.ridge={ridge} --out a"
        assert command(f"compare {RECIPE} {words}") == 0
    assert len(trained) == 2


def test_another_task_fits_a_split_ahead_of_its_run(monkeypatch):
    words = f"compare {RECIPE} --predictors network,ntk --folds 2"
    alone = zoo.compare(RECIPE, predictors=["network", "ntk"], folds=2)
    trained = counted(monkeypatch, zoo.tasks.Classification, "on_fit_start")
    solved = counted(monkeypatch, Twin, "fit")
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for count, task in enumerate("10", 1):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert command(f"{words} --jobs 1 --out a") == 0
        assert len(trained) == len(solved) == count
    found = [row["test_by_split"] for row in rows_of("a/splits=2").values()]
    assert found == alone["test_by_split"].tolist()


def test_a_twins_setting_trains_one_network(monkeypatch):
    steps = counted(monkeypatch, zoo.tasks.Classification, "on_fit_start")
    vary = {"twin.ridge": [1e-3, 1e3]}
    zoo.compare(RECIPE, vary=vary, predictors=["network", "ntk"], out="a")
    first, second = rows_of("a/ridge=0.001"), rows_of("a/ridge=1000.0")
    assert len(steps) == 1
    assert first["network"]["test"] == second["network"]["test"]
    assert (first["NTK"]["ridge"], second["NTK"]["ridge"]) == (1e-3, 1e3)


def test_objects_from_python_are_varied_and_known_again(monkeypatch):
    x, trained = torch.randn(40, 3), counted(monkeypatch, Network, "fit")
    data, options = Tensors((x, x[:, 0])), {"predictors": ["network"], "trainer": {"max_steps": 1}}
    options |= {"vary": {"model.depth": np.array([1, 2]), "data.train_subset": [5]}, "out": "a"}

    def build(depth):
        return MLP(3, 1, 4, depth=depth)

    for _ in range(2):
        frame = zoo.compare(build, data, **options)
    assert frame[["parameters", "train_samples"]].values.tolist() == [[21, 5], [41, 5]]
    assert len(trained) == 2
    for other in Tensors((x, x[:, 1])), Tensors((x, x[:, 0]), train_transform=torch.neg):
        with pytest.raises(FileExistsError, match="an object from Python"):
            zoo.compare(build, other, **options)


def test_a_curve_is_refused_for_data_that_ignores_its_subsets():
    class Whole(Digits):
        def within_caps(self, train, val):
            return len(train), len(val)

    with pytest.raises(ValueError, match="Whole does not keep within train_subset"):
        zoo.compare(RECIPE, Whole(), vary={"data.train_subset": [9, 18]})


def test_zoo_fit_names_each_run_and_tells_of_one_that_fails(capsys):
    words = f"fit {RECIPE} --optimizer SGD --trainer.max_epochs 3"
    assert command(f"{words} --vary optimizer.init_args.lr=1e30,1e-2") == 1
    (folder,) = Path("runs").glob("tiny-lr-*")
    assert states(folder) == {"lr=1e+30": "failed", "lr=0.01": "finished"}
    assert "zoo: error: lr=1e+30: " in capsys.readouterr().err
    assert "lr: 0.01" in (folder / "lr=0.01/config.yaml").read_text()


@pytest.mark.parametrize("end", ["max_steps 3", "check_val_every_n_epoch 3"])
def test_the_fits_of_several_seeds_are_validated_on_their_last_weights(end):
    words = f"{RECIPE} --data.batch_size 30 --task.optimizer.lr 0.5 --trainer.max_epochs 4"
    words += f" --data.val_fraction 0.7 --trainer.{end}"
    assert command(f"fit {words} --seed_everything 5 --seeds 2 --out a") == 0
    assert command("validate a/seed=6 --out b") == 0
    (row,) = zoo.results("a").to_dict("records")
    assert row["seeds"] == 2
    assert row["val_by_seed"][1] == pytest.approx(zoo.results("b").val[0])


@pytest.mark.parametrize(("part", "rows"), [("data", "network,ntk"), ("twin", "ntk")])
def test_a_learning_curve_keeps_validation_whole(part, rows, monkeypatch):
    solved = counted(monkeypatch, Twin, "fit")
    vary = f"--vary {part}.max_train_samples=20,50"
    assert command(f"compare {RECIPE} --predictors {rows} {vary} --out a") == 0
    large, small = (twin.setup.data.splits for (twin,) in solved)
    assert (len(small.train), len(large.train)) == (20, 50)
    assert torch.isin(small.train.rows, large.train.rows).all()
    assert torch.equal(small.val.rows, large.val.rows)
    assert torch.equal(small.tests["test"][0][0], large.tests["test"][0][0])
    assert solved[1][0]._is_subset
    assert rows_of("a/train_subset=20")["NTK"]["train_samples"] == 20


@pytest.mark.parametrize("solver", ["cholesky", "features"])
def test_a_subset_takes_the_kernels_work_and_fits_its_own_samples(solver, monkeypatch):
    x, y = next(iter(Digits(batch_size=90).test_dataloader()))
    x, y = x.flatten(1), y[:, None].float()
    kernel, memo = zoo.infinite_width(MLP(64, 1, depth=1)), Memo(Path("memo"))

    def predictions(rows, memo):
        twin = TwinPredictor(kernel, ["ntk"], 0.1, SolverOptions(solver=solver, n_components=256))
        twin.memo = memo
        twin.fit([(x[rows], y[rows])], [(x[60:75], y[60:75])], [[(x[75:], y[75:])]])
        return twin.predict("ntk", x[75:])

    subset = list(range(1, 60, 2))
    expected = zoo.KernelRegressor(kernel, "ntk", 0.1).fit(x[subset], y[subset]).predict(x[75:])
    predictions(list(range(60)), memo)
    monkeypatch.setattr("zoo.inference.solvers.gram.gram_matrices", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(type(kernel.features(["ntk"], 256)), "__call__", None)
    tolerance = 1e-5 if solver == "cholesky" else 0.3
    torch.testing.assert_close(predictions(subset, memo), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary model.widht=4,8", "Did you mean 'model.width'"),
        ("--vary model.width=4,eight", "width=eight"),
        ("--vary model.activation=relu,rleu", "activation=rleu"),
        ("--vary task.optimizer.lr=0.1,-1", "Invalid learning rate"),
        ("--vary task.optimizer.lr=1e-3,0.001", "0.001 twice"),
        ("--vary model.width=4 --widths 8", "varied twice"),
        ("--vary model.width", "KEY=a,b,c"),
        ("--vary data.train_subset=9,0", "numbers of samples"),
        ("--vary model.depth=1,2,3,4,5,6,7,8,9,10,11 --seeds 1000", "11,000 runs"),
        ("--jobs 2", "--jobs shares out"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message, capsys):
    assert command(f"compare {RECIPE} {words} --predictors network") == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_twin_is_not_fitted_without_what_was_appended(capsys):
    assert command("fit shapes/pccn --predictors ntk --model.points+ 4") == 1
    assert "give the whole list" in capsys.readouterr().err


def test_a_comma_in_brackets_or_quotes_belongs_to_its_value():
    line = CommandLine(["--vary", """data.target=[a,b], "c,d",007,{e: 1, f: 2}"""], ())
    assert line.vary == [("data.target", [["a", "b"], "c,d", "007", {"e": 1, "f": 2}])]


@given(
    st.lists(
        st.text() | st.integers() | st.sampled_from(["../a", "A", "a"]), min_size=1, unique=True
    )
)
def test_each_value_has_a_plain_folder_of_its_own(values):
    names = names_of([{"data.path": value, "model.path": "x" * 99} for value in values], "")
    assert len({name.casefold() for name in names}) == len(values)
    assert all(Path(name).name == name and len(name.encode()) < 255 for name in names)
    assert not set("".join(names)) & set("\\:*?\"'<>|$`; \n\0")


def test_launched_jobs_stay_apart_and_each_has_a_gpu(monkeypatch):
    place = {"RANK": 6, "LOCAL_RANK": 2, "WORLD_SIZE": 8, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2}
    for name, value in place.items():
        monkeypatch.setenv(name, str(value))
    with launch.side_by_side(4, None) as share, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        assert launch.own_device({"accelerator": "cuda"}) == {"devices": [2]}
        assert not launch.placed({"devices": 1})
    assert (list(range(5))[share.runs], share.is_first) == ([1, 3], False)
    assert not launch.own_device({"accelerator": "cuda"})

    for name, value in {"ID": 5, "COUNT": 3, "MIN": 1, "MAX": 7}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    with pytest.raises(ValueError, match="must be a range"):
        slurm.place_in_array()

"""A run folder is data: it runs no code, and its links lead no writing astray."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.training.mishaps import QUIET, zoo
from zoo.runtime import atomic

FIT = (
    "fit digits/continuous-mlp --model.width 4 --data.max_train_samples 10 "
    f"--data.max_test_samples 4 --trainer.max_epochs 1 {QUIET}"
)
CODE = """
import pathlib
from pytorch_lightning import Callback
from zoo.models import ContinuousMLP
pathlib.Path({mark!r}).touch()
def same(x):
    return x
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert zoo(f"{FIT} --out {folder}") == 0
    return folder


@pytest.fixture(autouse=True)
def run(trained, in_scratch):
    shutil.copytree(trained, "run")
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("own_code", "run")]:
        del sys.modules[name]


@pytest.fixture
def mark(tmp_path):
    """It exists once the code in the run folder has been imported."""
    Path("run/own_code.py").write_text(CODE.format(mark=str(tmp_path / "ran")))
    return tmp_path / "ran"


def edit(key, value):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    section, name = key.split(".")
    config[section][name] = value
    Path("run/config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("folder", "words", "key", "value"),
    [
        (".", "test run", "model.class_path", "own_code.ContinuousMLP"),
        ("run", "validate .", "model.class_path", "own_code.ContinuousMLP"),
        (".", "fit run/config.yaml --out run", "model.class_path", "run.own_code.ContinuousMLP"),
        (".", "compare run/config.yaml", "model.class_path", "own_code.ContinuousMLP"),
        (".", "test --config run/config.yaml", "model.class_path", "own_code.ContinuousMLP"),
        ("run", "test .", "data.transform", "own_code.same"),
        (".", "fit run", "trainer.callbacks", [{"class_path": "run.own_code.Callback"}]),
        (".", "test run", "trainer.callbacks", "[run.own_code.Callback]"),
    ],
)
def test_code_in_the_folder_is_not_run(folder, words, key, value, mark, monkeypatch, capsys):
    edit(key, value)
    monkeypatch.chdir(folder)
    assert zoo(words) == 1
    assert "--trust_code" in capsys.readouterr().err
    assert not mark.exists()


@pytest.mark.parametrize(
    "value",
    [
        "os.getcwd",
        "torch.save",
        "zoo.runtime.atomic.os.getcwd",
        {"class_path": "argparse.Namespace"},
        "{class_path: numpy.poly1d}",
    ],
)
def test_a_config_names_no_arbitrary_callable(value, capsys):
    edit("data.transform", value)
    assert zoo("test run") == 1
    assert capsys.readouterr().err.count("--trust_code") == 1


def test_the_option_lets_it_run_and_a_config_cannot_give_it(mark, capsys):
    edit("model.class_path", "own_code.ContinuousMLP")
    assert zoo("test run --trust_code") == 0
    assert mark.exists()
    with Path("run/config.yaml").open("a") as stream:
        stream.write("trust_code: true")
    assert zoo("test run") == 1
    assert "cannot set trust_code" in capsys.readouterr().err


def test_the_users_own_project_needs_no_option(mark, tmp_path):
    Path("own_code.py").write_text(CODE.format(mark=str(tmp_path / "own")))
    edit("model.class_path", "own_code.ContinuousMLP")
    edit("data.transform", "own_code.same")
    edit("data.train_transform", "torch.tanh")
    edit("task.loss", {"class_path": "torch.nn.CrossEntropyLoss"})
    assert zoo("test run") == 0
    assert not mark.exists()


@pytest.mark.parametrize("name", ["file", ".file.partial"])
def test_a_write_follows_no_link(name):
    Path("mine.txt").write_text("mine")
    Path("run", name).symlink_to("../mine.txt")
    atomic.replace(Path("run/file"), "new")
    assert (Path("mine.txt").read_text(), Path("run/file").read_text()) == ("mine", "new")


def test_a_run_follows_no_link(capsys):
    Path("mine").mkdir()
    Path("mine/text").write_text("mine")
    for name in ("final.ckpt", "metrics.csv", ".lock"):
        Path("run", name).unlink()
    links = {
        "metrics.csv": "text",
        ".final.ckpt.partial": "text",
        ".lock": "new",
        "checkpoints": "",
    }
    for name, target in links.items():
        Path("run", name).symlink_to(f"../mine/{target}")
    assert zoo("fit run") == 1
    assert "run/checkpoints is a link" in capsys.readouterr().err
    Path("run/checkpoints").unlink()
    assert zoo("fit run") == 0
    assert {file.name: file.read_text() for file in Path("mine").iterdir()} == {"text": "mine"}

"""A run knows its data and its settings, and keeps both."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from datamodules import DataModule, Description, Splits, Table
from tests.stored.examples import FITS, RELEASES, score_in, weights_of
from tests.training.mishaps import PLAN, PLANNED, QUIET, final, sends, zoo
from zoo import recipes
from zoo.recipes import load_recipe
from zoo.training import fingerprint as fingerprints
from zoo.training.config import RunConfig
from zoo.training.fingerprint import changes, fingerprint

TABLE = f"table/continuous-mlp --model.width 4 --model.depth 1 --trainer.max_epochs 2 {QUIET}"


def write_table(path, rows=40, scale=1.0):
    x = np.random.default_rng(0).normal(size=(rows, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": scale * x.sum(1)}).to_csv(path, index=False)


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


class Own(DataModule):
    """It lists no sources."""

    views = ("vector",)

    def __init__(self, x, **kwargs):
        super().__init__(**kwargs)
        self.x = x

    def load(self):
        samples = TensorDataset(self.x, torch.zeros(len(self.x), 1))
        train, val = (Subset(samples, rows) for rows in self.hold_out(len(self.x) - 5))
        test = Subset(samples, range(len(self.x) - 5, len(self.x)))
        return Splits(Description("regression", {}), train, val, {"test": test})


def differs(first, second):
    return changes(fingerprint(first, {}), fingerprint(second, {}))


@given(row=st.integers(0, 99), column=st.integers(0, 2))
def test_an_edit_of_any_one_value_of_a_users_data_is_noticed(row, column):
    x = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    edited = x.clone()
    edited[row, column] += 1e-3
    assert "other samples" in differs(Own(x), Own(edited))


def test_the_split_and_the_order_count_but_not_rounding_or_the_batch_size():
    x = torch.randn(100, 3)
    assert differs(Own(x), Own(x, seed=1))
    assert differs(Own(x), Own(x.flip(1)))
    assert not differs(Own(x), Own(x.nextafter(torch.randn(100, 3) * 99), batch_size=7))


def test_a_file_counts_to_its_end_wherever_it_lies(monkeypatch, tmp_path):
    """With the digests remembered, as those of large files are."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprints, "_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprints, "_SETTLED_SECONDS", -1)

    def found(name):
        return fingerprint(Own(torch.ones(9, 1), root="."), {"path": name})

    Path("a").write_bytes(bytes(2**24) + b"a")
    before = found("a")
    Path("a").rename("b")
    assert not changes(before, found("b"))
    assert not changes(before, found("b"))
    Path("c").write_bytes(bytes(2**24) + b"b")
    Path("c").replace("b")
    assert "another content" in changes(before, found("b"))


def test_a_subclass_of_ours_may_read_more_than_its_sources():
    class Shifted(Table):
        def read(self):
            source = super().read()
            source.y[7] += self.shift
            return source

    write_table("t.csv")
    first, second = Shifted("t.csv"), Shifted("t.csv")
    first.shift, second.shift = 0, 1
    assert differs(first, second)


def test_a_finished_comparison_is_shown_only_for_its_own_data_and_solver(capsys):
    Path("root").mkdir()
    write_table("root/t.csv")
    command = f"compare {TABLE} --data.path t.csv --predictors [ntk] --out out"
    assert zoo(f"{command} --data.root root") == 0
    before = results("out")
    Path("root").rename("moved")
    Path("moved/t.csv").touch()
    assert zoo(command := f"{command} --data.root moved") == 0
    assert results("out") == before

    write_table("moved/t.csv", scale=1000)
    assert zoo(command) == 1
    assert "The data has changed" in capsys.readouterr().err
    assert results("out") == before

    write_table("moved/t.csv")
    assert zoo(f"{command} --twin.solver cg") == 0
    assert [row["solver"] for row in before["rows"] + results("out")["rows"]] == ["cholesky", "cg"]


def test_a_run_is_scored_on_its_own_split_or_on_data_that_is_named(capsys):
    write_table("t.csv")
    assert zoo(f"fit {TABLE} --data.path t.csv --out run") == 0
    assert zoo("test run --out first") == 0
    shutil.copy("t.csv", "copy.csv")
    write_table("t.csv", rows=50)
    for words in (
        "test run",
        "validate run --data.max_test_samples 3",
        f"test {TABLE} --data.path t.csv --ckpt_path run/final.ckpt",
        "test run --data.path copy.csv --data.seed 1",
    ):
        assert zoo(words) == 1
        assert "--other_data" in capsys.readouterr().err
    assert zoo("test run --data.path copy.csv --out second") == 0
    assert score_in("second") == score_in("first")
    Path("t.csv").rename("other.csv")
    assert zoo("test run --data.path other.csv") == 1  # it has grown from the training table
    assert "holds rows of that table" in capsys.readouterr().err
    write_table("other.csv", scale=2)
    assert zoo("test run --data.path other.csv") == 0
    assert "the data differs" in capsys.readouterr().err


def test_a_stopped_run_keeps_its_recipe_and_its_data(monkeypatch, capsys):
    shutil.copytree(recipes._SHIPPED / "table", "shipped/table")
    monkeypatch.setattr(recipes, "_SHIPPED", Path("shipped"))
    write_table("t.csv")
    command = f"fit {TABLE} --data.path t.csv {PLANNED}"
    PLAN[0] = sends(signal.SIGTERM)
    assert zoo(f"{command} --data.batch_size 5") == 143
    (run,) = Path("runs").iterdir()
    assert zoo(f"{command} --out {run}") == 1
    assert "data.batch_size was 5" in capsys.readouterr().err

    write_table("t.csv", scale=2)
    assert zoo(command := f"{command} --data.batch_size 5") == 0
    assert not (run / "final.ckpt").exists()

    write_table("t.csv")
    file = Path("shipped/table/continuous-mlp.yaml")
    file.write_text(
        yaml.safe_dump(recipes.merged(load_recipe(file).settings, {"task.warmup": 0.5}))
    )
    assert zoo(command) == 0
    assert "task.warmup was 0.05 and is 0.5" in capsys.readouterr().err
    assert final(run)["recipe"]["task"]["warmup"] == 0.05


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("test digits/convnet", "needs trained weights"),
        ("validate digits/convnet", "needs trained weights"),
        ("test digits/convnet --pretrained cifar10/convnet", "Fine-tune it"),
        (f"test {RELEASES[0]}/runs/table", "pass --ckpt_path"),
    ],
)
def test_untrained_weights_are_not_scored(words, message, capsys):
    assert zoo(words) == 1
    assert message in capsys.readouterr().err


def test_only_a_config_that_a_run_has_saved_keeps_the_defaults_of_format_1():
    saved, written = (
        RunConfig(load_recipe(RELEASES[0] / file)).values
        for file in ("runs/table/config.yaml", "recipe.yaml")
    )
    assert (saved.data.split, written.data.split) == ("random", "stratified")
    assert saved.version == written.version == 2


def test_the_command_of_format_1_finds_its_run_though_recipe_and_defaults_have_changed():
    shutil.copytree(RELEASES[0], ".", dirs_exist_ok=True)
    assert zoo(f"fit {FITS['pairs']} --data.split stratified --out runs/pairs") == 1
    assert zoo(f"fit {FITS['pairs']}") == 0
    expected = np.load("expected.npz")["weights of pairs"]
    np.testing.assert_allclose(weights_of("runs/pairs/final.ckpt"), expected, atol=1e-3)


def test_a_run_of_format_1_names_its_old_rows_and_knows_its_file(capsys):
    shutil.copytree(RELEASES[0], ".", dirs_exist_ok=True)
    words = f"{TABLE} --trainer.max_epochs 3 --data.batch_size 8 --data.path data/prices.csv"
    network = "runs/stopped/table-continuous-mlp/network"
    assert zoo(f"test {words} --ckpt_path {network}/final.ckpt --out tested") == 0
    assert score_in("tested") == pytest.approx(results("runs/stopped")["rows"][0]["test"], 1e-4)
    assert zoo(f"compare {words} --out runs/stopped") == 0
    notes = [note["note"] for note in results("runs/stopped")["notes"]]
    assert any("network: computed by an earlier release" in note for note in notes)

    pd.read_csv("data/prices.csv")[::-1].to_csv("data/prices.csv", index=False)
    assert zoo(f"compare {words} --out runs/finished") == 1
    assert "the content of data/prices.csv" in capsys.readouterr().err
    assert zoo("test runs/stopped") == 1
    assert "another content" in capsys.readouterr().err

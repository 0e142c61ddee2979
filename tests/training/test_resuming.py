"""The same command continues a run, and nothing that goes wrong costs a good checkpoint."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.mishaps import (
    PLAN,
    PLANNED,
    QUIET,
    assert_same_weights,
    final,
    sends,
    spoil,
    zoo,
)
from zoo.comparison.predictors.network import Network
from zoo.comparison.predictors.twin import Twin
from zoo.saving.checkpoint import load_state, save_state

SMALL = "--data.max_train_samples 20 --data.max_test_samples 5 --data.batch_size 5"
DIGITS = f"digits/continuous-mlp --model.width 8 {SMALL} --trainer.max_epochs 2 {QUIET} {PLANNED}"
FIT = f"fit {DIGITS} --checkpoints.every_steps 2"

RANDOM = """
model: {class_path: PCCN, width: 4, points: [8], k: 4, dropout: 0.3}
data: {class_path: GeneratedShapes, train_samples: 25, test_samples: 5, max_points: 16,
       batch_size: 4, yaw: 180, jitter: 0.05}
task:
  schedule: {class_path: pytorch_lightning.cli.ReduceLROnPlateau, monitor: train_loss,
             patience: 0, factor: 0.7, threshold: 9}
trainer:
  max_epochs: 3
  accumulate_grad_batches: 2
  callbacks:
    - tests.training.mishaps.Planned
    - {class_path: ModelCheckpoint, init_args: {monitor: val_accuracy, mode: max, save_last: true}}
"""


def steps_saved(folder):
    return sorted(file.name for file in Path(folder).glob("checkpoints/*.ckpt"))


def rows(folder):
    return json.loads(Path(folder, "results.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("words", "stops"),
    [
        ("--trainer.val_check_interval 2 --trainer.max_steps 8", (0, 2, 3, 7)),
        ("--data.num_workers 1", (2, 4)),
    ],
)
def test_a_run_that_signals_stop_ends_as_one_that_nothing_stops(words, stops):
    """With augmentation, dropout, BatchNorm, accumulation and a schedule that follows a score."""
    Path("r.yaml").write_text(RANDOM)
    command = f"fit r.yaml {QUIET} {words}"
    assert zoo(f"{command} --data.num_workers 0 --out whole") == 0
    for step, number in zip(
        stops, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT) * 2, strict=False
    ):
        PLAN[step] = sends(number)
        assert zoo(command) == 128 + number
    assert zoo(command) == 0

    (stopped,) = Path("runs").iterdir()
    assert_same_weights("whole", stopped)
    for key in ("optimizer_states", "lr_schedulers", "global_step", "epoch"):
        assert repr(final("whole")[key]) == repr(final(stopped)[key])
    assert final("whole")["trained"]["curves"] == final(stopped)["trained"]["curves"]
    assert (stopped / "metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    assert final(stopped)["run_id"] == json.loads((stopped / "run.json").read_text())["id"]


@pytest.mark.parametrize(
    ("words", "stops", "saved"),
    [
        ("", (3, 6), [2, 5]),
        ("--trainer.val_check_interval 3 --trainer.callbacks+=EMAWeightAveraging", (4,), [4]),
    ],
)
def test_a_signal_does_not_wait_for_a_validation(words, stops, saved, monkeypatch):
    """The second case validates amid a step's batches, and with other weights than it trains."""
    monkeypatch.setattr("zoo.training.resuming._HOLDING_SECONDS", 1e9)
    Path("r.yaml").write_text(RANDOM)
    command = f"fit r.yaml {QUIET} --trainer.max_epochs 2 --data.val_fraction 0.2 {words}"
    assert zoo(f"{command} --out whole") == 0
    for step, last in zip(stops, saved, strict=True):
        PLAN[step, 0], PLAN[step, 1] = sends(signal.SIGTERM), pytest.fail
        assert zoo(f"{command} --out a") == 143
        assert f"step-{last}.ckpt" in steps_saved("a")
        del PLAN[step, 1]
    assert zoo(f"{command} --out a") == 0
    assert_same_weights("whole", "a")
    for key in ("optimizer_states", "lr_schedulers", "global_step"):
        assert repr(final("whole")[key]) == repr(final("a")[key])
    assert Path("a/metrics.csv").read_text() == Path("whole/metrics.csv").read_text()


def test_a_run_folder_is_enough_to_run_it_again():
    assert zoo(f"{FIT} --seed_everything true --out a") == 0
    assert zoo(f"{FIT} --seed_everything true --out b") == 0
    assert zoo("fit a/config.yaml --out again") == 0
    assert_same_weights("a", "again")
    with pytest.raises(AssertionError):
        assert_same_weights("a", "b", tolerance=1e-3)
    record = json.loads(Path("a/run.json").read_text())
    assert record["finished"]
    assert record["packages"]["torch"] == torch.__version__.partition("+")[0]
    assert steps_saved("a") == ["step-4.ckpt", "step-6.ckpt"]


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(capsys, caplog):
    assert zoo(f"{FIT} --out whole") == 0
    PLAN[5] = sends(signal.SIGTERM)
    assert zoo(f"{FIT} --out a") == 143
    assert zoo(f"{FIT} --out a --task.optimizer.lr 0.5") == 1
    assert "task.optimizer.init_args.lr was 0.005 and is 0.5" in capsys.readouterr().err

    newest = Path("a/checkpoints/step-6.ckpt")
    content, weights = newest.read_bytes(), next(iter(load_state(newest)["state_dict"].values()))
    at = content.index(weights.numpy().tobytes())
    newest.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    assert zoo(f"{FIT} --out a") == 0
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert "Continuing from a/checkpoints/step-4.ckpt" in caplog.text
    assert_same_weights("whole", "a")

    os.truncate("a/final.ckpt", 1000)
    assert zoo(f"{FIT} --out a") == 0
    assert_same_weights("whole", "a")


def test_a_full_disk_keeps_the_last_good_checkpoint(capsys, monkeypatch):
    def sync(descriptor):
        if any(Path("a").rglob(".*.ckpt.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        PLAN[5] = lambda task: patch.setattr(os, "fsync", sync)
        assert zoo(f"{FIT} --out a") == 1
    said = capsys.readouterr().err
    assert "step-6.ckpt: No space left on device. The checkpoints before it are kept" in said
    assert "error: Cannot write a/final.ckpt: No space left on device" in said
    assert steps_saved("a") == ["step-2.ckpt", "step-4.ckpt"]
    assert zoo(f"{FIT} --out a") == 0


@pytest.mark.parametrize("step", [4, 5, 7])
def test_nan_stops_the_run_before_it_is_saved(step, capsys):
    PLAN[step] = spoil
    assert zoo(f"{FIT} --out a") == 1
    assert "became nan" in capsys.readouterr().err
    saved = list(Path("a").rglob("*.ckpt"))
    assert len(saved) == 2
    assert all(
        w.isfinite().all() for file in saved for w in load_state(file)["state_dict"].values()
    )


def test_a_comparison_skips_what_it_has_finished(monkeypatch):
    command = f"compare {DIGITS} digits/continuous-mlp --twin.network.trainer.max_epochs 3"
    assert zoo(f"{command} --out whole") == 0

    calls, solve, score = [], Twin.fit, Network.details

    def solve_twin(twin):
        calls.append("twin")
        if calls.count("twin") == 2:
            (twin.folder / "grams").mkdir()
            os.kill(os.getpid(), signal.SIGINT)
        return solve(twin)

    monkeypatch.setattr(Twin, "fit", solve_twin)
    monkeypatch.setattr(Network, "details", lambda *a: calls.append("net") or score(*a))
    PLAN[9] = sends(signal.SIGTERM)  # only the matched network gets so far
    assert [zoo(command), zoo(command), zoo(f"{command} --data.num_workers 0")] == [143, 130, 0]
    assert calls == ["net", "net", "twin", "net", "net", "twin", "twin"]

    (folder,) = Path("runs").iterdir()
    assert (folder / "digits-continuous-mlp-2/grams").is_dir()
    whole, resumed = ([row | {"seconds": 0} for row in rows(out)] for out in ("whole", folder))
    assert whole == resumed
    pictures = (
        Path(out, "report.html").read_text().split("<img")[1:3] for out in ("whole", folder)
    )
    assert next(pictures) == next(pictures)


def test_a_checkpoint_that_is_named_says_what_has_changed_since(capsys):
    assert zoo(f"{FIT} --out a") == 0
    assert zoo("test a --data.seed 1") == 1
    assert "training samples may now be scored" in capsys.readouterr().err
    assert zoo("test a --data.seed 1 --other_data") == 0
    assert "data.seed was 0 and is 1" in capsys.readouterr().err
    assert zoo(f"{FIT} --ckpt_path a/final.ckpt --trainer.max_epochs 3 --out longer") == 0
    assert "saved: trainer.max_epochs was 2 and is 3." in capsys.readouterr().err
    assert final("longer")["global_step"] == 12


def test_a_state_that_could_not_be_loaded_is_named_when_it_is_saved():
    with pytest.warns(UserWarning, match="PosixPath in it cannot be loaded"):
        save_state({"callbacks": Path("somewhere")}, Path("a.ckpt"))


def test_two_processes_never_share_a_folder(capsys):
    holds = (
        "import fcntl; f = open('a/.lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX);"
        "print(flush=True); input()"
    )
    Path("a").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holds], **pipes) as other:
        other.stdout.readline()
        status = zoo(f"{FIT} --out a")
        other.communicate(b"\n")
    assert status == 1
    assert "A run is still going in a" in capsys.readouterr().err


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ckpt_path code.ckpt --weights_only false", "could run code"),
        ("--ckpt_path memory://a.ckpt", "not a local file"),
        ("--trainer.devices 9999 --trainer.accelerator cpu", "Ask for at most"),
        ("--trainer.devices 9999 --trainer.accelerator cuda", "CUDA|cuda|GPU"),
        ("--trainer.num_nodes 2", "torchrun or srun"),
        ("--out .", "another run's results, such as code.ckpt"),
    ],
)
def test_bad_input_gets_a_message(words, message, capsys):
    torch.save({"state_dict": Runs()}, "code.ckpt")
    assert zoo(f"{FIT} {words}") == 1
    assert re.search(message, capsys.readouterr().err)
    assert not Path("ran").exists()

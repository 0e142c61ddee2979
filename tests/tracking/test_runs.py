"""The real client, offline or against a stand-in for the server that fails in each way."""

import os
import re
import signal
import subprocess
import sys

import pytest
import wandb

from tests.tracking.offline import client_process, logged
from zoo.runtime.signals import Interrupted
from zoo.training.tracking import runs
from zoo.training.tracking.runs import Run, Tracker


def log_epochs(tracker, id, *epochs):
    with Run(tracker, id, id, "network", {}) as run:
        for epoch in epochs:
            run.log({"epoch": epoch, "train_loss": 1 / epoch})


def uploaded_epochs(server, id):
    return [row["epoch"] for _, row in sorted(server.history[id].items())]


def test_the_same_id_continues_a_run_on_the_server(server):
    log_epochs(Tracker(), "a", 1, 2)
    wandb.teardown()
    log_epochs(Tracker(), "a", 2, 3)
    assert uploaded_epochs(server, "a") == [1, 2, 2, 3]


def test_the_offline_parts_of_a_run_are_joined_by_sync(server, monkeypatch, tmp_path):
    with monkeypatch.context() as offline:
        offline.setenv("WANDB_MODE", "offline")
        log_epochs(Tracker(), "a", 1, 2)
        log_epochs(Tracker(), "a", 3, 4)
        wandb.teardown()
    assert not server.asked
    folders = [part.folder for part in logged(tmp_path)]
    subprocess.run([sys.executable, "-m", "wandb", "sync", *folders], check=True, timeout=120)
    assert uploaded_epochs(server, "a") == [1, 2, 3, 4]


def test_every_key_follows_wandbs_rule_and_stays_apart_from_the_others(server):
    keys = ["iou_traffic-sign", "iou_traffic sign", "iou_traffic_sign", "5 é", "iou_车", "iou_人"]
    with Run(Tracker(), "a", "a", "network", {}) as run:
        run.log({"epoch": 1} | {key: at for at, key in enumerate(keys)})
        run.summarise({"baselines": {"no motion": {"test_iou_a.b": 7}}})
        assert run._run.summary["baselines"]["no_motion"]["test_iou_a_b"] == 7
    (row,) = server.history["a"].values()
    assert all(re.fullmatch("[_a-zA-Z][_a-zA-Z0-9]*", key) for key in row)
    names = ["iou_traffic_sign_", "iou_traffic_sign__", "iou_traffic_sign", "_5_e"]
    assert [row[name] for name in (*names, "iou_u8f66", "iou_u4eba")] == list(range(6))


def log_out(server):
    del os.environ["WANDB_API_KEY"]


def refuse_the_key(server):
    server.status = 401


def be_down(server):
    server.status = 503
    os.environ["WANDB_HTTP_TIMEOUT"] = "1"


def fail_after_the_login(server):
    assert wandb.login(prompt=False)
    server.status, wandb.setup().settings.init_timeout = 503, 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (log_out, "wandb login"),
        (refuse_the_key, "Cannot use wandb at http://127.0.0.1"),
        (be_down, "Cannot use wandb at http://127.0.0.1"),
        (fail_after_the_login, "Cannot use wandb at http://127.0.0.1"),
    ],
)
def test_without_a_server_runs_go_offline_with_one_message(
    fault, message, server, tmp_path, caplog
):
    fault(server)
    tracker = Tracker()
    log_epochs(tracker, "a", 1, 2)
    log_epochs(tracker, "b", 4)

    (warning,) = [record for record in caplog.records if record.name.startswith("zoo")]
    assert message in warning.message
    curves = [run.curve("train_loss") for run in logged(tmp_path, "offline-run-*")]
    assert curves == [{1: 1, 2: 0.5}, {4: 0.25}]


def test_a_server_that_is_lost_midway_is_not_waited_for(server, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(runs, "_FINISH_SECONDS", 1)
    with Run(tracker := Tracker(), "a", "a", "network", {}) as run:
        server.status = 503
        run.log({"epoch": 1, "train_loss": 3})
    log_epochs(tracker, "b", 1)

    first, second = logged(tmp_path)
    assert f"The upload of {first.folder} is not complete" in caplog.text
    assert first.curve("train_loss") == {1: 3}
    assert second.folder.name.startswith("offline")


def test_the_death_of_wandbs_own_process_is_survived(caplog, tmp_path):
    with Run(tracker := Tracker(), "a", "a", "network", {}) as run:
        client_process().kill()
        for epoch in range(100):
            run.log({"epoch": epoch})
    assert "wandb could not" in caplog.text
    log_epochs(tracker, "b", 1)
    assert logged(tmp_path, "*-b")[0].curve("train_loss") == {1: 1}


def test_a_run_of_the_users_is_left_alone(tmp_path):
    with wandb.init(id="own") as own:
        log_epochs(Tracker(), "a", 1)
        assert wandb.run is own
        own.log({"epoch": 7, "mine": 1})
    theirs, ours = logged(tmp_path)
    assert (theirs.curve("mine"), theirs.curve("train_loss")) == ({7: 1}, {})
    assert ours.curve("train_loss") == {1: 1}


@pytest.mark.parametrize(
    ("error", "in_sweep", "is_preempted"),
    [
        (FloatingPointError(), False, False),
        (Interrupted(signal.SIGINT), False, False),
        (Interrupted(signal.SIGTERM), False, True),
        (Interrupted(signal.SIGTERM), True, False),
        (Interrupted(signal.SIGUSR1), True, True),
    ],
)
def test_a_run_that_stops_early_says_so(error, in_sweep, is_preempted, tmp_path):
    if in_sweep:
        os.environ["WANDB_SWEEP_ID"] = "sweep"
    with pytest.raises(type(error)), Run(Tracker(), "a", "a", "network", {}):
        raise error
    (run,) = logged(tmp_path)
    assert (run.exit_code, bool(run.of("preempting"))) == (1, is_preempted)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ModuleNotFoundError, match=r"continuum-zoo\[wandb\]"):
        Tracker()

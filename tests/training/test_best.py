"""The recipe for tables ends with the weights that validated best."""

import logging
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.training.mishaps import PLAN, PLANNED, QUIET, assert_same_weights, final, sends, zoo

FIT = (
    "fit table/continuous-mlp --data.path t.csv --model.width 16 --trainer.max_epochs 12 "
    f"--task.optimizer.lr 0.03 --data.val_fraction 0.4 {QUIET}"
)


@pytest.mark.parametrize(("metric", "best"), [("rmse", min), ("accuracy", max)])
def test_the_final_weights_give_the_best_score_of_the_curve(metric, best, caplog):
    noise = np.random.default_rng(0).normal(size=(80, 9))
    if metric == "accuracy":
        noise[:, -1] = noise[:, -1] > 0
    np.savetxt("t.csv", noise, delimiter=",")
    remarks = logging.getLogger("pytorch_lightning")
    remarks.addHandler(caplog.handler)
    assert zoo(f"{FIT} --out a") == 0
    remarks.removeHandler(caplog.handler)
    assert "GPU available" in caplog.text
    assert "Tip" not in caplog.text

    curve = list(final("a")["trained"]["curves"]["val"].values())
    assert curve[-1] != best(curve)
    assert zoo("validate a --out scored") == 0
    scores = np.genfromtxt("scored/scores.csv", delimiter=",", names=True)
    assert scores[f"val_{metric}"] == pytest.approx(best(curve))


def test_the_best_weights_outlast_a_stop():
    np.savetxt("t.csv", np.random.default_rng(0).normal(size=(80, 9)), delimiter=",")
    assert zoo(f"{FIT} --out whole") == 0
    planned = PLANNED.replace("callbacks ", "callbacks+=")
    PLAN[10] = sends(signal.SIGTERM)
    assert zoo(f"{FIT} {planned} --out stopped") == 143
    assert zoo(f"{FIT} {planned} --out stopped") == 0
    assert_same_weights("whole", "stopped")
    assert Path("whole/metrics.csv").read_text() == Path("stopped/metrics.csv").read_text()

"""Which weights a training ends with: the best in validation, or an average."""

import logging
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback

from datamodules import Tensors
from tests.training.mishaps import PLAN, PLANNED, QUIET, assert_same_weights, final, sends, zoo
from zoo import KeepBest
from zoo.tasks import Regression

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


def noise(scale=1.0):
    return Tensors((torch.randn(40, 8), scale * torch.randn(40)), val_fraction=0.4, batch_size=8)


def fitted(task, data, *callbacks, epochs=6, **options):
    """The Trainer, and the validation scores of its epochs."""
    curve = []
    record = LambdaCallback(on_validation_end=lambda _, t: curve.append(t.scores["val"][t.metric]))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    quiet |= {"enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = Trainer(max_epochs=epochs, callbacks=[*callbacks, record], **quiet)
    trainer.fit(task, data, **options)
    return trainer, list(curve)


def regression(cls=Regression):
    return cls(torch.nn.Linear(8, 1), optimizer=partial(torch.optim.Adam, lr=0.3))


def score(task, data):
    metric = task.new_metric()
    for batch in data.val_dataloader():
        task.update_metric(metric, task.predict(batch), batch)
    return metric.compute()[task.metric].item()


def test_a_metric_of_ones_own_is_followed_in_its_stated_direction_or_refused():
    class Closeness(Regression):
        metric = "closeness"

        def update_metric(self, metric, prediction, batch):
            metric.update(1 / (1 + (prediction - batch[1]).square()))

    with pytest.raises(ValueError, match="higher_is_better"):
        fitted(regression(Closeness), noise(), KeepBest())
    Closeness.higher_is_better = True
    _, curve = fitted(task := regression(Closeness), data := noise(), KeepBest())
    assert score(task, data) == pytest.approx(max(curve))


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_average_is_kept_and_saved(order):
    task, data = regression(), noise()
    trainer, curve = fitted(task, data, *[KeepBest(), EMAWeightAveraging(decay=0.5)][::order])
    assert curve[-1] != min(curve)
    trainer.save_checkpoint("a.ckpt")
    saved = Regression.load_from_checkpoint("a.ckpt", model=torch.nn.Linear(8, 1))
    assert score(task, data) == score(saved, data) == pytest.approx(min(curve))


def test_an_old_best_counts_only_for_the_training_that_it_belongs_to():
    data, keep = noise(), KeepBest()
    trainer, first = fitted(regression(), data, keep)
    trainer.save_checkpoint("a.ckpt")
    other, resumed = noise(100), {"epochs": 8, "ckpt_path": "a.ckpt"}
    for callback, options in (keep, {}), (KeepBest(), resumed):
        _, curve = fitted(task := regression(), other, callback, **options)
        assert score(task, other) == pytest.approx(min(curve))

    fitted(task := regression(), data, again := KeepBest(), **resumed)
    assert again.best["epoch"] <= 6
    assert score(task, data) == pytest.approx(min(first))


def test_a_run_that_starts_from_anothers_checkpoint_has_its_own_best():
    np.savetxt("t.csv", np.random.default_rng(0).normal(size=(80, 9)), delimiter=",")
    assert zoo(f"{FIT} --out a") == 0
    assert zoo(f"{FIT} --trainer.max_epochs 14 --ckpt_path a/final.ckpt --out b") == 0
    assert [final(run)["callbacks"]["KeepBest"]["epoch"] > 12 for run in "ab"] == [False, True]


def test_a_stochastic_weight_average_is_what_a_run_ends_with_even_after_a_stop():
    np.savetxt("t.csv", np.random.default_rng(0).normal(size=(80, 9)), delimiter=",")
    planned = PLANNED.replace("callbacks ", "callbacks+=")
    swa = (
        f"{FIT} --trainer.max_epochs 5 --data.batch_size 16 {planned} "
        "--trainer.callbacks+=StochasticWeightAveraging --trainer.callbacks.swa_lrs=0.01 "
        "--trainer.callbacks.swa_epoch_start=2"
    )
    assert zoo(f"{swa} --out whole") == 0
    average = final("whole")["callbacks"]["StochasticWeightAveraging"]["average_model_state"]
    torch.testing.assert_close(final("whole")["state_dict"], average)
    PLAN[7] = sends(signal.SIGTERM)
    assert [zoo(f"{swa} --out stopped") for _ in range(2)] == [143, 0]
    assert_same_weights("whole", "stopped")

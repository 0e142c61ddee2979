"""Where a rank runs, from simulated variables of SLURM and simulated counts of GPUs."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_only

from tests.training.mishaps import QUIET, final, zoo
from zoo.tasks import Regression
from zoo.training import launch, slurm

TINY = f"digits/continuous-mlp --model.width 4 --data.max_train_samples 8 {QUIET}"
TINY += " --data.max_test_samples 4 --trainer.max_epochs 1"
OPTIONS = {"accelerator": "auto", "devices": 1, "num_nodes": 1}


@pytest.fixture
def as_task(monkeypatch):
    def become(counts, rank, short=None, **more):
        places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
        variables = {
            "JOB_ID": 123456,
            "NTASKS": sum(counts),
            "STEP_NUM_TASKS": sum(counts),
            "STEP_NUM_NODES": len(counts),
            "STEP_TASKS_PER_NODE": short or ",".join(map(str, counts)),
            "STEP_NODELIST": "gpu[07-09]",
            "PROCID": rank,
            "NODEID": places[rank][0],
            "LOCALID": places[rank][1],
        }
        own = {f"SLURM_{name}": str(value) for name, value in (variables | more).items()}
        monkeypatch.setattr(os, "environ", environment | own)
        return places[rank]

    environment = dict(os.environ)
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # a strategy sets it
    monkeypatch.setattr("lightning_utilities.core.rank_zero.rank_zero_only.rank", 0, raising=False)
    return become


@pytest.mark.parametrize(
    ("counts", "short"), [((4, 4), "4(x2)"), ((4, 2), None), ((3, 3, 1), "3(x2),1"), ((3,), None)]
)
@pytest.mark.parametrize("sees", ["no GPU", "its own GPU", "the node's GPUs"])
def test_every_task_gets_its_rank_and_its_device(counts, short, sees, as_task, monkeypatch):
    for rank in range(sum(counts)):
        node, local = as_task(counts, rank, short)
        os.environ.update(slurm.as_torchrun())
        gpus = {"no GPU": 0, "its own GPU": 1}.get(sees, counts[node])
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        strategy = launch._probe(OPTIONS).strategy
        assert str(strategy.root_device) == (f"cuda:{local * (gpus > 1)}" if gpus else "cpu")
        assert strategy.distributed_sampler_kwargs == {"num_replicas": sum(counts), "rank": rank}
        strategy.launcher.launch(lambda: None)  # Lightning's own check of the numbers
    assert os.environ["MASTER_ADDR"] == "gpu07"
    if counts == (4, 4) and sees != "its own GPU":
        assert launch.placed(OPTIONS) == {"devices": 4, "num_nodes": 2}


@pytest.mark.parametrize(
    ("variables", "task", "terminal", "is_rank"),
    [
        ({"JOB_NAME": "bash", "PTY_PORT": 1}, "a shell", "/dev/pts/0", False),
        ({"JOB_NAME": "debugging", "PTY_PORT": 1}, "a shell", "/dev/pts/0", False),
        ({"JOB_NAME": "interactive", "PTY_PORT": 1}, "this process", "/dev/pts/0", True),
        ({"JOB_NAME": "interactive"}, "a script", None, True),
        ({"JOB_NAME": "zoo"}, "a script", None, True),
    ],
)
def test_a_command_that_is_typed_in_one_task_is_no_rank(
    variables, task, terminal, is_rank, as_task, monkeypatch
):
    as_task([4], 0, TASK_PID=os.getpid() + (task != "this process"), **variables)
    process = SimpleNamespace(pid=int(os.environ["SLURM_TASK_PID"]), terminal=lambda: terminal)
    monkeypatch.setattr(psutil, "Process", lambda _: process)
    assert bool(slurm.as_torchrun()) == is_rank


def test_a_run_in_an_interactive_shell_on_a_mac_takes_the_cpu(as_task, monkeypatch, capsys):
    as_task([4], 0, JOB_NAME="bash")
    monkeypatch.setattr(launch, "_join", pytest.fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("lightning_fabric.accelerators.MPSAccelerator.is_available", lambda: True)
    assert zoo(f"fit {TINY} --trainer.devices auto --out fitted") == 0
    assert final("fitted")["trained"]["devices"] == 1
    assert zoo(f"compare {TINY} --predictors [nngp]") == 0

    for words, message in (
        (f"fit {TINY} --trainer.accelerator mps", "MPS has no float64"),
        (f"compare {TINY} --trainer.accelerator mps", "MPS has no float64"),
        ("predict fitted image.png --device mps", "needs float64"),
    ):
        assert zoo(words) == 1
        assert message in capsys.readouterr().err
    assert launch.accelerator({"accelerator": "gpu"}) == "cuda"


def test_a_task_refuses_mps_under_a_users_trainer():
    task = Regression(torch.nn.Linear(1, 1))
    task.trainer = Trainer(accelerator="cpu", logger=False)
    task.trainer.strategy._root_device = torch.device("mps")
    with pytest.raises(ValueError, match="accelerator='cpu'"):
        task.setup("fit")

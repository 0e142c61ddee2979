"""Starts the ranks of a command, or joins those that torchrun or SLURM has started.

This happens once, before any data is read. Lightning would launch anew for each Trainer, and only
once the data is needed already.
"""

import atexit
import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from zoo.signals import Interrupted
from zoo.training import ranks
from zoo.training.quiet import quiet_lightning

_PLACEMENT = ("accelerator", "devices", "num_nodes")


@contextmanager
def launched(trainers: Sequence[Mapping[str, Any]], argv: Sequence[str] | None) -> Iterator[None]:
    """Run the block on all the devices that the Trainers' options ask for.

    `argv` is the command for further ranks to run. Without it they must be there already.
    """
    with ExitStack() as stack:
        _translate_slurm()
        if ranks.count() == 1:
            if not _is_launched() and (count := _devices_asked(trainers)) > 1:
                stack.enter_context(_other_ranks(count, argv))
            if _is_launched() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                _join(_agreed(trainers))
                (atexit.register if argv is None else stack.callback)(ranks.disconnect)
        if not ranks.is_first():
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
        try:
            yield
        except Exception as error:
            ranks.require_shared(error)
            if argv is not None and not ranks.is_first():
                raise SystemExit(1) from None  # the first rank says why
            raise
        except BaseException as error:
            if isinstance(error, Interrupted) and error.together:
                ranks.wait()  # for the first, which may be closing its logs
            else:
                ranks.abandon()
            raise
        ranks.wait()


def placed(options: Mapping[str, Any]) -> dict[str, Any]:
    """A Trainer's `devices` and `num_nodes`. The launcher's numbers stand above the recipe's."""
    if not _is_launched():
        return {}
    world = int(os.environ.get("WORLD_SIZE", 1))
    local, devices = int(os.environ.get("LOCAL_WORLD_SIZE", world)), options["devices"]
    if world % local:
        raise ValueError(f"Every node must run as many ranks: this has {local} of {world}")
    is_listed = isinstance(devices, list) and len(devices) == local
    return {"devices": devices if is_listed else local, "num_nodes": world // local}


def environment() -> Any:
    """Never SLURM's, which would save and requeue from inside a signal handler."""
    return TorchElasticEnvironment() if ranks.count() > 1 else LightningEnvironment()


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ


def _agreed(trainers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = ({key: options[key] for key in _PLACEMENT} for options in trainers)
    for key in _PLACEMENT:
        if any(other[key] != first[key] for other in others):
            raise ValueError(f"On several devices all recipes need one trainer.{key}: pass it")
    return first


def _probe(options: Mapping[str, Any]) -> Trainer:
    """Lightning reads `devices`, and refuses GPUs that are not there."""
    with quiet_lightning():
        return Trainer(**options, plugins=[LightningEnvironment()], barebones=True)


def _devices_asked(trainers: Sequence[Mapping[str, Any]]) -> int:
    if any(options["num_nodes"] != 1 for options in trainers):
        raise ValueError(
            "Several nodes need torchrun or srun to start their ranks. "
            "For this machine alone, pass --trainer.num_nodes 1."
        )
    asked = [{key: t[key] for key in _PLACEMENT} for t in trainers if t["devices"] not in (1, "1")]
    if all(_probe(options).num_devices == 1 for options in asked):
        return 1
    probe, cores = _probe(_agreed(trainers)), psutil.cpu_count() or 1
    if probe.strategy.root_device.type == "cpu" and probe.num_devices > cores:
        problem = f"trainer.devices is {probe.num_devices}, on a CPU with {cores} cores"
        if probe.num_devices > 2 * cores:
            raise ValueError(f"{problem}. Ask for at most {cores}.")
        warnings.warn(f"{problem}: fewer would be faster", stacklevel=1)
    return probe.num_devices


def _translate_slurm() -> None:
    """Into torchrun's variables. A batch script has SLURM_NTASKS too, but is a single process."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and not _is_launched():
        nodes = os.environ["SLURM_STEP_NODELIST"]
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
        os.environ.update(
            RANK=os.environ["SLURM_PROCID"],
            LOCAL_RANK=os.environ["SLURM_LOCALID"],
            GROUP_RANK=os.environ["SLURM_NODEID"],
            WORLD_SIZE=str(tasks),
            LOCAL_WORLD_SIZE=str(-(-tasks // int(os.environ["SLURM_STEP_NUM_NODES"]))),
        )


def _join(options: Mapping[str, Any]) -> None:
    if parent := os.environ.get("ZOO_FIRST_RANK"):
        threading.Thread(target=_die_with, args=[int(parent)], daemon=True).start()
    device = _probe({**options, **placed(options)}).strategy.root_device
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group(
            dist.Backend.default_device_backend_map[device.type],
            timeout=ranks.PATIENCE,
            device_id=None if device.type == "cpu" else device,
        )
    ranks.connect(int(os.environ["LOCAL_RANK"]))
    asked, given = options["devices"], placed(options)["devices"]
    if str(asked) not in ("1", "-1", "auto", str(given)) and ranks.is_first():
        warnings.warn(
            f"trainer.devices is {asked}, but the launcher has started {given} on each node. "
            "Its number counts, for the batch of a step too.",
            stacklevel=1,
        )


@contextmanager
def _other_ranks(count: int, argv: Sequence[str] | None) -> Iterator[None]:
    if argv is None:
        raise ValueError(
            f"From Python, start the script on {count} devices with "
            f"`torchrun --standalone --nproc-per-node {count} SCRIPT`"
        )
    before = dict(os.environ)
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(find_free_network_port()),
        RANK="0",
        LOCAL_RANK="0",
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
    )
    children = []
    for rank in map(str, range(1, count)):
        own = {"RANK": rank, "LOCAL_RANK": rank, "ZOO_FIRST_RANK": str(os.getpid())}
        # -P: like the command itself, do not let the current folder hide a package.
        command = [sys.executable, "-P", "-m", "zoo", *argv]
        children.append(subprocess.Popen(command, env=os.environ | own))
    over = threading.Event()
    for number, child in enumerate(children, 1):
        threading.Thread(target=_watch, args=[number, child, over], daemon=True).start()
    try:
        yield
    finally:
        over.set()
        for child in children:
            child.kill()  # they write nothing, and have said what they had to
            child.wait()
        os.environ.clear()
        os.environ.update(before)


def _watch(rank: int, child: subprocess.Popen, over: threading.Event) -> None:
    """The first rank notices a death by itself, unless it is still joining or waits for a GPU."""
    if (status := child.wait()) and not over.wait(2 * ranks.MEETING.total_seconds()):
        print(f"zoo: error: Rank {rank} has died, with status {status}", file=sys.stderr)
        os._exit(1)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)

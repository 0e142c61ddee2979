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
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from zoo.runtime import joining, ranks
from zoo.runtime.documents import Keywords, Settings
from zoo.runtime.signals import Interrupted
from zoo.runtime.state import kept_process
from zoo.training import slurm
from zoo.training.quiet import quiet_lightning

_PLACEMENT = ("accelerator", "devices", "num_nodes")
_OF_A_RANK = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    "SLURM_STEP_NUM_TASKS",
)
_JOB = "ZOO_JOB"


@contextmanager
def launched(trainers: Sequence[Settings], argv: Sequence[str] | None) -> Iterator[None]:
    """Run the block on all the devices that the Trainers' options ask for.

    `argv` is the command for further ranks to run. Without it they must be there already.
    """
    with ExitStack() as stack:
        for options in trainers:
            accelerator(options)  # refuses before any data is read
        if not _is_launched():
            os.environ.update(slurm.as_torchrun())
        if ranks.count() > 1:
            joining.bind_gloo()  # an earlier call has put the environment back
        else:
            if not _is_launched() and (count := _devices_asked(trainers)) > 1:
                stack.enter_context(_other_ranks(count, argv))
            if _world() > 1:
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


class Share(NamedTuple):
    """A process's part of some runs that do not depend on each other."""

    runs: slice
    """Those of its machine or its array's task, whose processes each take the next that is free."""
    is_first: bool
    """Whether it is the first of those processes."""


@contextmanager
def side_by_side(jobs: int, argv: Sequence[str] | None) -> Iterator[Share]:
    """Run the block in `jobs` processes that do not join each other, each on a GPU of its own.

    They are started as ranks are: by this function from `argv`, or else by torchrun or srun. With
    more jobs than GPUs, some share one. Without a GPU, they share the threads.
    """
    task, tasks = slurm.place_in_array()
    if jobs == 1:
        yield Share(slice(task, None, tasks), True)
        return
    with ExitStack() as stack:
        stack.enter_context(kept_process())
        if not _is_launched():
            os.environ.update(slurm.as_torchrun())
        if not _is_launched():
            stack.enter_context(_other_ranks(jobs, argv, are_needed=False))
        _follow_first_rank()
        place = {name: int(os.environ.pop(name)) for name in _OF_A_RANK if name in os.environ}
        node, nodes = place.get("GROUP_RANK", 0), place.get("GROUP_WORLD_SIZE", 1)
        os.environ[_JOB] = str(place["LOCAL_RANK"])
        if "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(max(threads // place.get("LOCAL_WORLD_SIZE", jobs), 1))
        yield Share(slice(task * nodes + node, None, tasks * nodes), place["LOCAL_RANK"] == 0)


def own_device(options: Settings) -> Keywords:
    """A Trainer's `devices` within `side_by_side`. A saved recipe does not hold them."""
    if _JOB not in os.environ or accelerator(options) != "cuda":
        return {}
    return {"devices": [int(os.environ[_JOB]) % torch.cuda.device_count()]}


def placed(options: Settings) -> Keywords:
    """A Trainer's `devices` and `num_nodes`. The launcher's numbers stand above the recipe's.

    Lightning takes all nodes to have equally many ranks, each of which sees all its node's GPUs.
    Where that is not so, a rank passes for a node of its own, with one device.
    """
    if not _is_launched():
        return {}
    world = _world()
    local, devices = int(os.environ.get("LOCAL_WORLD_SIZE", world)), options["devices"]
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", world // local))
    is_listed = isinstance(devices, list) and len(devices) == local
    gpus = torch.cuda.device_count() if accelerator(options) == "cuda" else 0
    own = int(os.environ["LOCAL_RANK"])
    if local * nodes == world and own < local and not 0 < gpus < local:
        return {"devices": devices if is_listed else local, "num_nodes": nodes}
    if not gpus:
        return {"devices": 1, "num_nodes": world}
    return {"devices": [devices[own] if is_listed else own % gpus], "num_nodes": world}


def accelerator(options: Settings) -> Any:
    """A Trainer's `accelerator`. Lightning's "auto" and "gpu" take MPS, which has no float64."""
    asked = options.get("accelerator", "auto")
    if asked == "auto":
        return "cuda" if CUDAAccelerator.is_available() else "cpu"
    if asked == "mps" or isinstance(asked, MPSAccelerator):
        raise ValueError(
            "Apple's MPS has no float64, which scores and twins need. "
            "Set trainer.accelerator to auto or cpu."
        )
    return "cuda" if asked == "gpu" else asked


def environment(options: Settings) -> Any:
    """For `placed` options. Never SLURM's, which would save and requeue in a signal handler."""
    return _Ranks(options["num_nodes"]) if _world() > 1 else LightningEnvironment()


class _Ranks(TorchElasticEnvironment):
    """The launched ranks, as `placed` lays them out."""

    def __init__(self, nodes: int) -> None:
        self.is_own_node = nodes == self.world_size()

    def local_rank(self) -> int:
        return 0 if self.is_own_node else super().local_rank()

    def node_rank(self) -> int:
        return self.global_rank() if self.is_own_node else super().node_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Each run of a Trainer begins here. NCCL would not wait long for a rank that is busy."""
        super().validate_settings(num_devices, num_nodes)
        ranks.wait()


def _world() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if _is_launched() else 1


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ


def _agreed(trainers: Sequence[Settings]) -> Keywords:
    first, *others = ({key: options[key] for key in _PLACEMENT} for options in trainers)
    for key in _PLACEMENT:
        if any(other[key] != first[key] for other in others):
            raise ValueError(f"On several devices all recipes need one trainer.{key}: pass it")
    return first


def _probe(options: Settings) -> Trainer:
    """Lightning reads `devices`, and refuses GPUs that are not there."""
    options = {**options, **placed(options), "accelerator": accelerator(options)}
    with quiet_lightning():
        return Trainer(**options, plugins=[environment(options)], barebones=True)


def _devices_asked(trainers: Sequence[Settings]) -> int:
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


def _join(options: Settings) -> None:
    _follow_first_rank()
    device = _probe(options).strategy.root_device
    if dist.is_initialized():
        joining.bind_gloo()
    else:
        joining.join(device)
    ranks.connect(int(os.environ["LOCAL_RANK"]))
    asked, given = options["devices"], int(os.environ.get("LOCAL_WORLD_SIZE", _world()))
    count = len(asked) if isinstance(asked, list) else asked
    if str(count) not in ("1", "-1", "auto", str(given)) and ranks.is_first():
        warnings.warn(
            f"trainer.devices is {asked}, but the launcher has started {given} on this node. "
            "Its number counts, for the batch of a step too.",
            stacklevel=1,
        )


@contextmanager
def _other_ranks(count: int, argv: Sequence[str] | None, are_needed: bool = True) -> Iterator[None]:
    """Ranks that `are_needed` end the command if one dies. Others have work to save."""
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
    for number, child in enumerate(children if are_needed else (), 1):
        threading.Thread(target=_watch, args=[number, child, over], daemon=True).start()
    try:
        yield
    finally:
        over.set()
        for child in children:
            if are_needed:
                child.kill()  # they write nothing, and have said what they had to
            else:
                child.terminate()
        for child in children:
            child.wait()
        os.environ.clear()
        os.environ.update(before)


def _watch(rank: int, child: subprocess.Popen, over: threading.Event) -> None:
    """The first rank notices a death by itself, unless it is still joining or waits for a GPU."""
    if (status := child.wait()) and not over.wait(2 * ranks.MEETING.total_seconds()):
        print(f"zoo: error: Rank {rank} has died, with status {status}", file=sys.stderr)
        os._exit(1)


def _follow_first_rank() -> None:
    if parent := os.environ.get("ZOO_FIRST_RANK"):
        threading.Thread(target=_die_with, args=[int(parent)], daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)

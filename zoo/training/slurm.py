"""Reads a process's place from the variables that SLURM gives its tasks."""

import os
import re

import psutil
from pytorch_lightning.plugins.environments import SLURMEnvironment


def as_torchrun() -> dict[str, str]:
    """The variables that torchrun would set, if this process is one of several tasks of srun.

    A batch script has SLURM_NTASKS too, but is a single process.
    """
    env = os.environ
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or _is_typed_in_a_shell():
        return {}
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    counts = env.get("SLURM_STEP_TASKS_PER_NODE", f"{-(-tasks // nodes)}(x{nodes})")
    first = SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"])
    return {
        "MASTER_ADDR": env.get("MASTER_ADDR", first),
        "MASTER_PORT": env.get("MASTER_PORT", str(15000 + int(env["SLURM_JOB_ID"]) % 10000)),
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "GROUP_RANK": env["SLURM_NODEID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_WORLD_SIZE": _expanded(counts)[int(env["SLURM_NODEID"])],
        "GROUP_WORLD_SIZE": str(nodes),
    }


def place_in_array() -> tuple[int, int]:
    """Return this task's number in its job array, from 0, and the number of tasks."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return 0, 1
    usual = {"ID": 0, "COUNT": 1, "MIN": 0, "STEP": 1}
    own, count, first, step = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", value)) for name, value in usual.items()
    )
    last = first + (count - 1) * step
    tasks = range(first, last + 1, step)
    if own not in tasks or int(os.environ.get("SLURM_ARRAY_TASK_MAX", last)) != last:
        raise ValueError("To share a study, an array's tasks must be a range, as in --array 0-7")
    return tasks.index(own), count


def _expanded(counts: str) -> list[str]:
    """Each node's number of tasks, from SLURM's short form: "4(x2),2" stands for 4, 4 and 2."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [count for count, repeats in runs for _ in range(int(repeats or 1))]


def _is_typed_in_a_shell() -> bool:
    """After `srun --ntasks 4 --pty bash`, a command runs in one task, and no other rank comes.

    Lightning goes by the job's name alone. But the tasks of an srun within such a job have that
    name too: they are this very process, or have no terminal.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True

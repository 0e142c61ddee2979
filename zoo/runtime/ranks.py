"""What the processes of one run say to each other. A single process needs no setting up."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zoo.runtime import joining

T = TypeVar("T")

MEETING = timedelta(seconds=15)

_groups: dict[str, Any] = {}
_local_rank = 0


class RankError(RuntimeError):
    """The ranks are out of step, so the command cannot go on to anything else."""


def connect(local_rank: int) -> None:
    """Groups on the CPU beside the default one, so that no message waits for a GPU."""
    global _local_rank
    _local_rank = local_rank
    for name in ("messages", "meeting"):
        _groups[name] = dist.new_group(backend="gloo", timeout=joining.PATIENCE)
    _groups["meeting"].set_timeout(MEETING)  # only now, since connecting may take longer


def disconnect() -> None:
    """Leave together, since a launcher kills all ranks once one has left with an error."""
    if _groups and meet():  # NCCL would wait for a dead rank
        dist.destroy_process_group()
    _groups.clear()


def abandon() -> None:
    """Leave without waiting for the others."""
    _groups.clear()


def group() -> Any:
    return _groups.get("messages")


def count() -> int:
    return dist.get_world_size() if _groups else 1


def rank() -> int:
    return dist.get_rank() if _groups else 0


def is_first() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if _groups:
        dist.all_gather_object(values, value, group())
    return values


def highest(*numbers: int) -> list[int]:
    if not _groups:
        return list(numbers)
    dist.all_reduce(agreed := torch.tensor(numbers), dist.ReduceOp.MAX, group())
    return agreed.tolist()


def from_first(function: Callable[..., T], *args: Any) -> T:
    """Call it on the first rank alone. Every rank gets its result, or raises its error."""
    if not _groups:
        return function(*args)
    answer: list[Any] = [None, None]
    if is_first():
        try:
            answer[0] = function(*args)
        except Exception as error:
            answer[1] = error
    dist.broadcast_object_list(answer, 0, group())
    if answer[1] is not None:
        raise answer[1]
    return answer[0]


def in_turn(function: Callable[[], T]) -> T:
    """The first rank, then the first of each other node, then the rest, who find the data ready."""
    if not _groups:
        return function()
    own_turn = 2 if _local_rank else min(rank(), 1)
    for turn in range(3):
        failure = None
        if turn == own_turn:
            try:
                result = function()
            except Exception as error:
                failure = error
        for number, message in enumerate(gather(failure and str(failure))):
            if message is not None:
                raise failure or RuntimeError(f"On rank {number}: {message}")
    return result


def wait() -> None:
    """For every rank that is alive, however long it takes."""
    if _groups:
        with suppress(RuntimeError):
            dist.barrier(group())


def meet() -> bool:
    """Whether every rank comes here soon."""
    try:
        if _groups:
            dist.barrier(_groups["meeting"])
    except RuntimeError:
        return False
    return True


def require_shared(error: Exception) -> None:
    """Return if every rank has failed. Otherwise the others are dead, or wait for this one."""
    if isinstance(error, RankError):
        raise error
    if meet():
        return
    is_lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    reason = "has lost another rank, which died or failed" if is_lost else f"failed: {error}"
    raise RankError(
        f"Rank {rank()} of {count()} {reason.rstrip('.')}. The same command continues the run."
    ) from error

"""What the processes of one run say to each other. A single process needs no setting up.

The functions speak among the ranks of a command, once it has called `connect`. `Ranks` shares out
one job among any ranks of `torch.distributed`, also those that a user's own program has started.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zoo.runtime import joining
from zoo.runtime.documents import Document

T = TypeVar("T")

MEETING = timedelta(seconds=15)
_SILENCE = timedelta(minutes=30)  # a working rank reports after every piece of a job

_groups: Document = {}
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
    return _gathered(value, group()) if _groups else [value]


def highest(*numbers: int) -> list[int]:
    if not _groups:
        return list(numbers)
    dist.all_reduce(agreed := torch.tensor(numbers), dist.ReduceOp.MAX, group())
    return agreed.tolist()


def from_first(function: Callable[..., T], *args: Any) -> T:
    """Call it on the first rank alone. Every rank gets its result, or raises its error."""
    if not _groups:
        return function(*args)
    answer: list[Any] = list(_attempt(partial(function, *args)) if is_first() else (None, None))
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
            result, failure = _attempt(function)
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


class Ranks:
    """The processes that share a job: all ranks if `distributed`, and otherwise this one alone."""

    def __init__(self, distributed: bool) -> None:
        if distributed and not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            joining.join(torch.device("cpu"))
        self.rank, self.size = 0, 1
        if distributed and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._group = _job_group(dist.group.WORLD)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result. An error on one is raised on all."""
        if self.size == 1:
            return [work()]
        result, failure = _attempt(work)
        with _naming_dead_ranks():
            reports = _gathered((result, _portable(failure)), self._group)
        if failure:
            raise failure
        for number, (_, report) in enumerate(reports):
            if report:
                raise report[0](f"Rank {number}: {report[1]}")
        return [result for result, _ in reports]

    def first(self, work: Callable[[], T]) -> T:
        """Let the first rank do the work, and return its result on all."""
        return self.each(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def work(self, amounts: Iterator[int], show: Callable[[int], None]) -> None:
        """Run this rank's `amounts` to their end, and `show` the sum of all that are done.

        No rank waits for another while it has work, yet each soon learns of a failure.
        """
        done, is_busy, failure = 0, True, None
        tally, exchange = torch.zeros(3, dtype=torch.int64), None
        while True:
            if is_busy:
                try:
                    done += next(amounts)
                except StopIteration:
                    is_busy = False
                except Exception as error:
                    is_busy, failure = False, error
            if exchange is not None and is_busy and not exchange.is_completed():
                continue
            with _naming_dead_ranks():
                if exchange is not None:
                    exchange.wait(_SILENCE)
                if exchange is not None or self.size == 1:
                    total, busy, failed = tally.tolist() if exchange else (done, is_busy, failure)
                    show(total)
                    if failed or not busy:
                        break
                if self.size > 1:
                    tally = torch.tensor([done, is_busy, failure is not None])
                    exchange = dist.all_reduce(tally, group=self._group, async_op=True)

        def report() -> None:
            if failure:
                raise failure

        self.each(report)


@cache
def _job_group(_world: object) -> Any:
    """Of gloo, also beside NCCL, whose watchdog would end a rank that waits for a long solve."""
    joining.bind_gloo()
    return dist.new_group(backend="gloo", timeout=joining.PATIENCE)


def _gathered(value: T, among: dist.ProcessGroup) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, among)
    return values


def _attempt(function: Callable[[], Any]) -> tuple[Any, Any]:
    """Return the result or the error, so that a rank that fails still answers the others."""
    try:
        return function(), None
    except Exception as error:
        return None, error


def _portable(error: Exception | None) -> tuple[type[Exception], str] | None:
    """Callers tell these kinds apart, so all ranks must see the same."""
    kinds = MemoryError, OSError, ValueError, ArithmeticError
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return None if error is None else (kind, str(error))


@contextmanager
def _naming_dead_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            "Another rank has died or cannot be reached. The finished tiles are kept, and the same "
            "command goes on from them, with any number of ranks."
        ) from error

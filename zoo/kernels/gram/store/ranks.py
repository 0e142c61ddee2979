"""The processes that share a job. They exchange only small messages: the tiles go by the disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from zoo.runtime import joining

Value = TypeVar("Value")

_SILENCE = timedelta(minutes=30)  # a working rank reports after every tile


class Ranks:
    """All of `torch.distributed`'s if `distributed`, and otherwise this process alone."""

    def __init__(self, distributed: bool) -> None:
        if distributed and not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            joining.join(torch.device("cpu"))
        self.rank, self.size = 0, 1
        if distributed and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._group = _own_group(dist.group.WORLD)

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. An error on one is raised on all."""
        if self.size == 1:
            return [work()]
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        reports: list[Any] = [None] * self.size
        with _naming_dead_ranks():
            dist.all_gather_object(reports, (result, _portable(failure)), self._group)
        if failure:
            raise failure
        for rank, (_, report) in enumerate(reports):
            if report:
                raise report[0](f"Rank {rank}: {report[1]}")
        return [result for result, _ in reports]

    def first(self, work: Callable[[], Value]) -> Value:
        """Done by the first rank, for all."""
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
def _own_group(_world: Any) -> Any:
    """Of gloo, also beside NCCL, whose watchdog would end a rank that waits for a long solve."""
    joining.bind_gloo()
    return dist.new_group(backend="gloo", timeout=joining.PATIENCE)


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

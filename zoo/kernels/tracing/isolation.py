"""Runs a model in float64, and watches it, without changing what other threads see.

Torch's default dtype and its generators belong to the whole process.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from zoo.kernels.inspecting import random_state

Result = TypeVar("Result")

TRACING = threading.RLock()
"""Is held while a model is traced, since some need functions to be wrapped."""


def doubled(value: Any) -> Any:
    """Undoes a cast such as `x.float()`, which the weights in float64 would not take."""
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


class InFloat64(TorchFunctionMode):
    """For the tensors that a forward pass makes in this thread, such as a first state of zeros."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return doubled(func(*args, **kwargs or {}))


def watched(run: Callable[[], Result]) -> tuple[Result, bool]:
    """The result, and whether it draws from a global generator.

    Another thread may be the one that draws. So a generator must move in each of several runs,
    and rest for as long between them.
    """
    for _ in range(5):
        before, start = random_state(), time.perf_counter()
        result = run()
        if (after := random_state()) == before:
            return result, False
        time.sleep(0.01 + time.perf_counter() - start)
        if random_state() != after:
            return result, False
    return result, True

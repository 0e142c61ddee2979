"""Looks at what a user's model does, without touching the model or other threads.

Torch's default dtype and its generators belong to the whole process.
"""

import copy
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from zoo.data import batches
from zoo.internals.modules import is_wrapper

Result = TypeVar("Result")

TRACING = threading.RLock()
"""Is held while a model is traced, since some need functions to be wrapped."""


def unwrapped_copy(model: nn.Module, replacements: Mapping[int, object]) -> nn.Module:
    """A copy without wrappers, in which the objects with these ids are replaced."""
    memo = dict(replacements)
    for module in model.modules():  # features kept from a forward pass cannot be copied
        for tensor in batches.tensors_of(vars(module)):
            if tensor.grad_fn:
                memo.setdefault(id(tensor), tensor.detach())
    for wrapper in filter(is_wrapper, reversed(list(model.modules()))):
        memo[id(wrapper)] = copy.deepcopy(next(wrapper.children()), memo)
    return copy.deepcopy(model, memo)


def backward_nodes(output: Tensor) -> Iterator[Node]:
    """Each step of the backward pass from this tensor."""
    waiting, seen = [output.grad_fn], set[Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [source for source, _ in node.next_functions]


def random_state() -> object:
    """The state of the global generators of torch, Python and NumPy, to compare with another."""
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    return torch.get_rng_state().tolist(), random.getstate(), list(keys), position


def doubled(value: object) -> Any:
    """Undoes a cast such as `x.float()`, which the weights in float64 would not take."""
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


class InFloat64(TorchFunctionMode):
    """For the tensors that a forward pass makes in this thread, such as a first state of zeros."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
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

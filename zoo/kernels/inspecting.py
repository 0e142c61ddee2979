"""Looks at what a user's model does, without touching the model."""

import copy
import random
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from zoo.data import batches
from zoo.internals.modules import is_compiled


def is_wrapper(module: nn.Module) -> bool:
    """It computes what its one child does, as `torch.compile`'s does."""
    is_parallel = isinstance(module, nn.DataParallel | DistributedDataParallel)
    return is_parallel or is_compiled(module)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, from within the wrappers around it."""
    while is_wrapper(module):
        module = next(module.children())
    return module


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

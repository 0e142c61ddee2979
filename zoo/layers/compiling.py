"""How the layers meet `torch.compile`.

A branch on a tensor's values breaks the graph. One break inside a loop over layers makes the
compiler give up the loop, and compile each layer apart until it reaches its limit. So such code is
either `uncompiled` and outside the loops, or a custom operator, which is one node of the graph.

An exported graph holds neither, since it runs without this package. There a size is a symbol, which
`len` would fix at the example's value: sizes that may vary are read from `shape`.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zoo.internals.compiler import backward_outside_autocast

_TRACED = WeakIdKeyDictionary()


def traced_once(function: Callable[..., Tensor], tensor: Tensor, *arguments: Hashable) -> Tensor:
    """For an export: layers that work out the same thing from a tensor share one copy of it."""
    known, key = _TRACED.setdefault(tensor, {}), (function, *arguments)
    if key not in known:
        known[key] = function(tensor, *arguments)
    return known[key]


def compiled(model: nn.Module, **options: Any) -> Callable[..., Tensor]:
    """Compile a model with `torch.compile`, for a backward pass that runs outside autocast.

    By default the compiler puts all of that pass under the forward's autocast, even where the
    forward suspends it.

    Args:
        model: The module to compile, which is left unchanged.
        **options: The arguments of `torch.compile`.

    Returns:
        A function to call in the model's place. It is no module, so no `_orig_mod` gets into a
        checkpoint's keys.
    """
    forward = torch.compile(model, **options)

    def run(*args: object, **kwargs: object) -> Tensor:
        with backward_outside_autocast():
            return forward(*args, **kwargs)

    return run

"""Runs a model without those of torch's fused operations that lack a derivative.

cuDNN's recurrent layers have no backward pass in eval mode, and no second one in any. They have no
forward-mode derivative either, and neither have oneDNN's LSTM, CUDA's fused cells, fused attention,
weight normalisation and the packing of sequences.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from zoo.internals.autograd import is_recurrent, pack_padded_sequence, weight_norm

Bias = Tensor | None
State = tuple[Tensor, ...]
"""A cell's output, and for an LSTM its memory."""


@contextmanager
def reverse_mode(model: nn.Module) -> Iterator[None]:
    """Let forward passes of the model have backward passes. Other models keep cuDNN's speed."""
    cudnn: Any = torch.backends.cudnn
    if not (cudnn.enabled and any(map(is_recurrent, model.modules()))):
        yield
        return
    # For the whole pass, since a layer hands its weights to cuDNN before it calls any function.
    cudnn.enabled = False
    try:
        yield
    finally:
        cudnn.enabled = True


@contextmanager
def forward_mode(model: nn.Module) -> Iterator[None]:
    """Let forward passes of the model take dual tensors. Recurrent layers lose their dropout."""
    with reverse_mode(model), sdpa_kernel(SDPBackend.MATH), _WrittenOut():
        yield


class _WrittenOut(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **kwargs) if kwargs else _PLAIN.get(func, func)(*args)


def _lstm_cell(x: Tensor, state: State, *weights: Tensor) -> State:
    """The weights are the input's, the state's, both biases, and perhaps a projection."""
    w_ih, w_hh, *others = weights
    b_ih, b_hh, projection = (*others, None, None, None)[:3]
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, -1)
    memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    output = o.sigmoid() * memory.tanh()
    return output if projection is None else F.linear(output, projection), memory


def _gru_cell(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> Tensor:
    x_reset, x_update, x_new = F.linear(x, w_ih, b_ih).chunk(3, -1)
    h_reset, h_update, h_new = F.linear(h, w_hh, b_hh).chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (h - new)


def _gru_step(x: Tensor, state: State, *weights: Tensor) -> State:
    return (_gru_cell(x, state[0], *weights),)


def _layers(cell: Callable[..., State], x: Tensor, *args: Any) -> State:
    """Stand in for `torch.lstm` or `torch.gru`, with either of their two lists of arguments."""
    if is_packed := isinstance(args[2], list | tuple):
        sizes, first, weights, has_biases, layers, _, _, is_bidirectional = args
        steps: Sequence[Tensor] = x.split(sizes.tolist())
    else:
        first, weights, has_biases, layers, _, _, is_bidirectional, batch_first = args
        steps = x.unbind(int(batch_first))
    first = (first,) if isinstance(first, Tensor) else first
    orders = (1, -1) if is_bidirectional else (1,)
    count, lasts = len(weights) // (layers * len(orders)), list[State]()
    for _ in range(layers):
        directions = []
        for order in orders:
            own = list(weights[len(lasts) * count :][:count])
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            state = tuple(part[len(lasts)] for part in first)
            outputs, last = _run(cell, steps[::order], state, own)
            directions.append(outputs[::order])
            lasts.append(last)
        steps = [torch.cat(parts, -1) for parts in zip(*directions, strict=True)]
    output = torch.cat(list(steps)) if is_packed else torch.stack(list(steps), int(batch_first))
    return output, *map(torch.stack, zip(*lasts, strict=True))


def _run(
    cell: Callable[..., State], steps: Sequence[Tensor], state: State, weights: list[Tensor]
) -> tuple[list[Tensor], State]:
    """A packed step holds only the first sequences. The others keep their state."""
    outputs = []
    for x in steps:
        new = cell(x, tuple(part[: len(x)] for part in state), *weights)
        state = tuple(torch.cat([a, b[len(x) :]]) for a, b in zip(new, state, strict=True))
        outputs.append(new[0])
    return outputs, state


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    places = torch.arange(x.shape[0] * x.shape[1]).view(x.shape[:2])
    places, sizes = pack_padded_sequence(places, lengths, batch_first)
    return x.flatten(0, 1)[places], sizes


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_PLAIN: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(_layers, _lstm_cell),
    torch.gru: partial(_layers, _gru_step),
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    pack_padded_sequence: _packed,
    weight_norm: _weight_norm,
}

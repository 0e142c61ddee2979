"""`nn.RNN`: one pair of weights serves every time step (Yang, 2020)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import NoTwinError
from zoo.kernels.program import duals, ops
from zoo.kernels.program.expansions import Expansion, corrected, needs_expansion
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.function_ops import Mapped
from zoo.kernels.program.non_gaussian import NonGaussianActivation
from zoo.kernels.program.registry import NEVER_KNOWN, Call, kernel_rule, without_rule
from zoo.kernels.program.signal import (
    Function,
    Known,
    Signal,
    require_channels,
    resolved,
    with_offset,
)
from zoo.kernels.program.steps import Context, Covariance, Op, Side
from zoo.kernels.program.terms import Terms, as_drawn, terms_of
from zoo.kernels.rules.dropout import Dropped
from zoo.kernels.rules.sums import concatenated
from zoo.layers.gaussian import GaussianRNN

NEVER_KNOWN.add(nn.utils.rnn.pack_padded_sequence)
without_rule(
    nn.LSTM, nn.GRU, reason="its gates multiply layers, which has no exact rule. nn.RNN has one"
)


Lengths = Callable[[Side], Tensor] | None
"""What gives the length of each of a side's sequences, or None if all are whole."""


class Packed(NamedTuple):
    padded: Signal | Known
    lengths: Lengths
    batch_first: bool
    ends_in_zeros: bool = False


@formula("recurrence")
@dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """The state at times t and t' is the dual of the drive plus `hidden` of the state before both.

    Tied weights correlate all pairs of times, and each pair adds its term to the NTK.
    """

    hidden: ops.Affine
    dual: duals.Dual
    reverse: bool
    lengths: Lengths
    non_gaussian: NonGaussianActivation | None = None
    """The same activation, where the drive has terms that are not Gaussian."""
    needs_variances = True

    @property
    def side_numbers(self) -> int:
        return self.non_gaussian.side_numbers if self.non_gaussian else 0

    def __call__(self, context: Context, drive: Covariance) -> Covariance:
        context.variances(drive)
        (v1, live1), (v2, live2) = context.memos(self, lambda side: self._own(side, context))
        expansions = self._expansions(context)
        (v1, v2), (live1, live2) = context.across(v1, v2), context.across(live1, live2)
        if self.reverse:
            drive = drive.map(lambda k: k.flip(list(range(2, k.ndim))))
        state, states = drive.map(lambda k: torch.zeros_like(k[:, :, 0])), []
        for t in range(drive.nngp.shape[2]):
            if drive.has_pairs:  # a whole row of the other side's times
                state = state.map(lambda k: F.pad(k[..., :-1], (1, 0)))
                variances, live = (v1[..., t, None], v2), live1[..., t, None] * live2
            else:
                variances, live = (v1[..., t], v2[..., t]), live1[..., t] * live2[..., t]
            carried = self.hidden(context, state)
            values, slopes = self.dual(drive.nngp[:, :, t] + carried.nngp, *variances)
            if expansions:
                now, (left, right) = (slice(None), slice(t, t + 1)), expansions
                both = torch.stack([values, slopes]).unsqueeze(3)
                right = right if drive.has_pairs else right[now]
                values, slopes = corrected(both, left[now], right, context.own).squeeze(3)
            state = Covariance(live * values, live * slopes * (drive.ntk[:, :, t] + carried.ntk))
            states.append(state)
        k = Covariance(*(torch.stack(part, 2) for part in zip(*states, strict=True)))
        return k.map(lambda k: k.flip(list(range(2, k.ndim)))) if self.reverse else k

    def _own(self, side: Side, context: Context) -> tuple[Tensor, Tensor]:
        """The variance before the activation, and whether a sequence is running, step by step."""
        drive = side.variances[context.step]
        live = torch.ones_like(drive)
        if self.lengths is not None:
            live = live * (
                torch.arange(drive.shape[1]).to(drive) < self.lengths(side).to(drive)[:, None]
            )
        drive, live = (part.flip(1) if self.reverse else part for part in (drive, live))
        state, variances = torch.zeros_like(drive[:, 0]), []
        terms = self._terms(side, context)
        for t in range(drive.shape[1]):
            variances.append(v := drive[:, t] + self.hidden.w_var * state)
            now = [part.at(slice(t, t + 1)) for part in terms]
            if self.non_gaussian and needs_expansion(now, v[:, None]):
                square = self.non_gaussian.expansion(now, v[:, None], degree=0).squares[:, 0, 0]
            else:
                square = self.dual(v, v, v)[0]
            state = live[:, t] * square
        return torch.stack(variances, 1), live

    def _terms(self, side: Side, context: Context) -> list[Terms]:
        """Of the drive, in the order of the steps."""
        terms = terms_of(context.step.inputs[0], side) if self.non_gaussian else []
        order = torch.arange(side.variances[context.step].shape[1], device=side.device)
        return [part.at(order.flip(0)) for part in terms] if self.reverse else terms

    def _expansions(self, context: Context) -> tuple[Expansion, Expansion] | None:
        def given(side: Side) -> tuple[list[Terms], Tensor]:
            return self._terms(side, context), side.memos[self][0]

        return self.non_gaussian.expansions(context, given) if self.non_gaussian else None


@kernel_rule(nn.utils.rnn.pack_padded_sequence)
def pack(
    call: Call,
    input: Signal | Known,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> Packed:
    return Packed(input, lengths, batch_first)


@kernel_rule(nn.utils.rnn.pad_packed_sequence)
def pad(
    call: Call,
    sequence: Packed,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Signal, Any]:
    states = sequence.padded
    if not (isinstance(states, Signal) and sequence.ends_in_zeros and padding_value == 0):
        raise NoTwinError("only an RNN's states, padded with zeros, have a rule")
    if total_length is None or (states.shape and total_length != states.shape[1]):
        raise NoTwinError("pass the input's length as total_length, or it depends on the batch")
    padded = states.rearranged(lambda ids: ids if batch_first else ids.transpose(0, 1))
    return padded, sequence.lengths


class Zeros:
    """A first state that takes its size from a hidden layer."""


@kernel_rule(torch.zeros, Tensor.new_zeros)
def zeros(call: Call, *args: object, **kwargs: object) -> Zeros:
    return Zeros()


@kernel_rule(nn.RNN, GaussianRNN)
def rnn(call: Call, input: Signal | Known | Packed, hx: object = None) -> tuple[Any, Any]:
    layer = call.target
    start = None if isinstance(hx, Zeros) else resolved(hx)
    if start is not None and start.any():
        raise NoTwinError("only a first state of zeros has a rule")
    given = input if isinstance(input, Packed) else Packed(input, None, layer.batch_first)
    x, lengths, batch_first, _ = given
    if isinstance(x, Known):
        x = x.along(-1, batch_axis=int(not batch_first))
    else:
        x = x.rearranged(lambda ids: ids if batch_first else ids.transpose(0, 1)).along(-1)
    if x.shape and len(x.shape) != 3:
        raise ValueError("it takes a batch of sequences of vectors")
    require_channels(x, layer.input_size)
    of_side = None if lengths is None else lambda side: resolved(lengths, side)

    finals: list[Signal] = []
    for depth in range(layer.num_layers):
        if depth and layer.training and layer.dropout:
            x = x.then(Dropped(layer.dropout, False), gaussians=())
        names = [f"l{depth}", f"l{depth}_reverse"][: 1 + layer.bidirectional]
        directions = [_direction(call, x, name, of_side) for name in names]
        finals += map(_final, directions, (of_side, None), (-1, 0))
        x = concatenated(directions)
    last = finals[0].rearranged(lambda ids: ids[None]) if len(finals) == 1 else tuple(finals)
    if lengths is not None:
        return Packed(x.rearranged(lambda ids: ids.mT), lengths, True, ends_in_zeros=True), last
    return x.rearranged(lambda ids: ids.permute((0, 2, 1) if batch_first else (2, 0, 1))), last


def _direction(call: Call, x: Signal, name: str, lengths: Lengths) -> Signal:
    layer = call.target
    drive = call.priors.centred(layer, f"weight_ih_{name}", f"bias_ih_{name}")
    hidden = call.priors.centred(layer, f"weight_hh_{name}", f"bias_hh_{name}")
    drive = replace(drive, b_var=drive.b_var + hidden.b_var, b_rate=drive.b_rate + hidden.b_rate)
    is_tanh = layer.nonlinearity == "tanh"
    function: Function = torch.tanh if is_tanh else torch.relu
    dual: duals.Dual = duals.tanh if is_tanh else duals.relu
    biases = [call.priors.slot(layer, f"bias_{part}_{name}") for part in ("ih", "hh")]
    drive = as_drawn(drive, x.step, call.priors.slot(layer, f"weight_ih_{name}"), biases)
    if offset := sum(bias.mean for bias in biases):
        function, dual = with_offset(function, dual, offset)
    x = x.mixed(drive, (layer, name), layer.hidden_size)
    real = NonGaussianActivation(ops.Activation(dual), function) if x.has_terms else None
    hidden = replace(hidden, b_var=0.0, b_rate=0.0)
    op = Recurrence(hidden, dual, name.endswith("reverse"), lengths, real)
    return x.then(op, gaussians=(), centred=is_tanh and not offset)


def _final(states: Signal, lengths: Lengths, index: int) -> Signal:
    """The state after each sequence's last step: [samples, channels]."""
    if lengths is None or states.shape is None:
        return states.rearranged(lambda ids: ids[..., index]).along(1)

    @formula("last_state")
    def choice(side: Side) -> Tensor:
        last = lengths(side).long().to(side.device) - 1
        if last.min() < 0 or last.max() >= states.step.positions:
            raise ValueError(f"Each length must be from 1 to {states.step.positions}")
        return F.one_hot(last, states.step.positions).double()[:, None]

    return states.then(Mapped(choice), states.shape[:2])

"""An embedding is a Linear layer on one-hot tokens."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.program import ops
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known, Layout, Signal
from zoo.kernels.program.steps import Context, Covariance, Side, Step
from zoo.kernels.rules.parameters import one_hot


@formula("tokens")
@dataclass(frozen=True)
class Tokens(ops.Input):
    """K is 1 between equal tokens, and 0 for the padding's."""

    vocabulary: int
    padding: int | None

    def values(self, side: Side) -> Tensor:
        tokens = super().values(side)
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            raise ValueError(f"Tokens must be from 0 to {self.vocabulary - 1}")
        return tokens

    def raw(self, side: Side) -> Tensor:
        return side.known[self.name][:, None]

    def entries(self, side: Side) -> tuple[Tensor, Tensor | None]:
        tokens = self.values(side)
        return (tokens != (-1 if self.padding is None else self.padding)).double(), tokens

    def __call__(self, context: Context) -> Covariance:
        left, right = context.across(
            self.values(context.left)[:, 0], self.values(context.right)[:, 0]
        )
        if context.pairs:
            left, right = left[..., None], right[..., None, :]
        k = ((left == right) & (left != (-1 if self.padding is None else self.padding))).double()
        return Covariance(k, torch.zeros_like(k))


@kernel_rule(nn.Embedding)
def embedding(call: Call, input: Signal | Known) -> Signal:
    layer = call.target
    if layer.max_norm is not None or layer.scale_grad_by_freq:
        raise NoTwinError("there is no rule for max_norm or scale_grad_by_freq")
    if not isinstance(input, Known):
        raise NoTwinError("its tokens depend on trained weights")
    if input.example is not None and input.example.is_floating_point():
        raise ValueError("it takes integer tokens")
    if input.is_shared and layer.padding_idx is None:  # as the positions of a sequence are
        tokens = input.example.cpu()
        step = ops.Fixed.step(values := one_hot(tokens.flatten()))
        x = Signal(step, Layout.of((1, len(values), *tokens.shape)))
        x = call.weighted(x, layer, layer.embedding_dim)
        return x.rearranged(lambda ids: ids[0].movedim(0, -1))
    shape = () if input.example is None else (len(input.example), 1, *input.example.shape[1:])
    layout = Layout.of(shape) if shape else None
    op = Tokens(input.name, 1, shape[1:], layer.num_embeddings, layer.padding_idx)
    x = Signal(Step(op, (), layout.positions if layout else 1), layout)
    if call.priors.slot(layer, "weight").draws_padding:  # that row is random, but is not trained
        every = Step(replace(op, padding=None), (), x.step.positions)
        drawn = call.weighted(replace(x, step=every), layer, layer.embedding_dim)
        rate, count = call.priors.centred(layer).w_rate, x.step.positions
        padding = Step(ops.Sum((1, -1)), (every, x.step), count)
        untrained = Step(ops.Affine(0.0, w_rate=-rate), (padding,), count)
        step = Step(ops.Sum((1, 1)), (drawn.step, untrained), count)
        x = replace(drawn, step=step, gaussians=((1.0, step),))
    else:
        x = call.weighted(x, layer, layer.embedding_dim)
    return x.rearranged(lambda ids: ids.movedim(1, -1))

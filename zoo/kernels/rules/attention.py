"""With 1/d scaling, a sample's attention matrix is the softmax of its own covariance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zoo.errors import NoTwinError
from zoo.kernels.program.formulas import formula
from zoo.kernels.program.maps import MatrixMap
from zoo.kernels.program.registry import Call, kernel_rule, without_rule
from zoo.kernels.program.signal import Known, Signal
from zoo.kernels.program.steps import Context, Covariance, Side, Step
from zoo.layers.attention import SelfAttention

without_rule(
    *(nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder),
    reason="with logits scaled by 1/sqrt(d), its limit is not Gaussian. zoo.layers.SelfAttention "
    "has a rule",
)


@formula("attended")
@dataclass(frozen=True, eq=False)
class Attended(MatrixMap):
    """K' = A K A'^T, and likewise T. The logits' own gradients vanish as 1/d."""

    causal: bool
    needs_variances = True
    carries_terms = False

    def matrix_of(self, side: Side, positions: int) -> Tensor:
        return side.memos[self]

    def __call__(self, context: Context, *inputs: Covariance) -> Covariance:
        queries, values = inputs
        if context.own:
            context.left.memos[self] = self.attention(queries.nngp[:, 0])
        return super().__call__(context, values)

    def attention(self, logits: Tensor) -> Tensor:
        """Each sample's matrix A, from its own covariance [samples, positions, positions]."""
        later = torch.ones_like(logits[0], dtype=torch.bool).triu(1)
        return logits.masked_fill(later & self.causal, -math.inf).softmax(-1)


@kernel_rule(SelfAttention)
def attention(call: Call, x: Signal | Known) -> Signal:
    layer = call.target
    if layer.value.out_features // layer.heads < max(layer.heads, 2):
        raise NoTwinError(f"each of its {layer.heads} heads has too few channels to count as wide")
    queries, values = (call.apply(part, x).along(-1) for part in (layer.query_key, layer.value))
    if values.shape and len(values.shape) != 3:
        raise ValueError("it takes [samples, positions, channels]")
    step = Step(Attended(layer.causal), (queries.step, values.step), values.step.positions)
    heads = Signal(step, values.layout).rearranged(lambda ids: ids.movedim(1, -1))
    return call.apply(layer.out, heads)

"""Self-attention in the scaling that has a Gaussian limit."""

from torch import Tensor, nn
from torch.nn import functional as F

from zoo.errors import require_positive
from zoo.layers.gaussian import GaussianLinear, Prior


class SelfAttention(nn.Module):
    """Self-attention that has a twin: softmax(q q^T / d) v for each head of d channels.

    A linear map follows. The layer maps `[batch, positions, in_features]` to
    `[batch, positions, width]`.

    Queries and keys share their weights, and the logits are divided by d, not by its root. So they
    tend to a fixed function of the input as the heads widen (Hron et al., 2020).

    Args:
        in_features: Channels of the input.
        width: Channels of the output, and of all heads together.
        heads: Number of heads.
        causal: Each position attends to those up to itself only.
        prior: The distribution of the initial weights.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        heads: int = 1,
        causal: bool = False,
        prior: Prior = Prior(),
    ) -> None:
        super().__init__()
        require_positive(in_features=in_features, width=width, heads=heads)
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.heads, self.causal = heads, causal
        self.query_key = GaussianLinear(in_features, width, prior=prior)
        self.value = GaussianLinear(in_features, width, prior=prior)
        self.out = GaussianLinear(width, width, prior=prior)

    def forward(self, x: Tensor) -> Tensor:
        q, v = (
            f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for f in (self.query_key, self.value)
        )
        heads = F.scaled_dot_product_attention(
            q, q, v, is_causal=self.causal, scale=1 / q.shape[-1]
        )
        return self.out(heads.transpose(1, 2).flatten(2))

"""A plain recurrent network."""

from typing import Literal

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.gaussian import GaussianLinear, GaussianRNN, Prior
from zoo.models.registry import register


@register("rnn")
class RNN(nn.Module):
    """A recurrent network, h_t = g(U x_t + W h_(t-1) + b), with a readout of its last state.

    It maps `[batch, *input_shape]` to `[batch, out_features]`, and reads an image row by row.

    Args:
        input_shape: A sequence's (steps, features), or an image's (channels, rows, columns).
        out_features: Length of an output vector.
        width: Size of the state.
        depth: Number of recurrent layers.
        activation: The state's activation.
        w_std: Initial standard deviation of the weights, times the root of their fan-in.
        b_std: Initial standard deviation of the biases.
        parameterization: For the NTK parameterization, use `zoo.parameterize`.
    """

    view = "grid"

    def __init__(
        self,
        input_shape: tuple[int, ...],
        out_features: int,
        width: int = 128,
        depth: int = 1,
        activation: Literal["tanh", "relu"] = "tanh",
        w_std: float = 1.0,
        b_std: float = 0.1,
        parameterization: Literal["standard", "mup"] = "standard",
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        if activation not in ("tanh", "relu"):
            raise ValueError(f"activation must be one of ['relu', 'tanh'], not {activation!r}")
        if len(input_shape) not in (2, 3):
            raise ValueError(f"input_shape must be (steps, features) or an image's: {input_shape}")
        self.is_image = len(input_shape) == 3
        features = input_shape[-1] * (input_shape[0] if self.is_image else 1)
        prior = Prior(parameterization, w_std, b_std)
        self.rnn = GaussianRNN(features, width, depth, activation, batch_first=True, prior=prior)
        self.readout = GaussianLinear(width, out_features, prior=prior)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(x.transpose(1, 2).flatten(2) if self.is_image else x)
        return self.readout(states[:, -1])

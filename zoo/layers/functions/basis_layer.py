"""Vector to function."""

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.functions.bases import BasisName, Modes, make_basis
from zoo.layers.functions.sampling import Box, Domain, Points, as_real
from zoo.layers.gaussian import GaussianWeights, Prior


class BasisLayer(nn.Module):
    """Maps a vector y to a function, f(t) = sum_i y_i w_i(t) + b(t).

    Each weight is an expansion in a basis, w_i(t) = sum_j W_ij psi_j(t), and so is b.

    Args:
        in_features: Length of the input vector.
        out_channels: Channels of the output function.
        out_domain: The output's (low, high) for each axis.
        basis: "cosine", "sine", "fourier" (periodic), "legendre", or "mlp" for an MLP of t.
        modes: Basis functions along each axis.
        smoothness: Mode k is damped by (1 + k)^-smoothness along each axis.
        kernel_width: Hidden units of the MLP, for `basis="mlp"`.
        bias: Whether to add b(t).
        prior: The weights' distribution.

    Example:
        >>> layer = zoo.layers.BasisLayer(8, 2)
        >>> layer(torch.randn(5, 8), (torch.linspace(0, 1, 100),)).shape
        torch.Size([5, 2, 100])
    """

    def __init__(
        self,
        in_features: int,
        out_channels: int,
        out_domain: Domain = ((0, 1),),
        *,
        basis: BasisName = "cosine",
        modes: Modes = 12,
        smoothness: float = 0.0,
        kernel_width: int = 32,
        bias: bool = True,
        prior: Prior = Prior(),
    ) -> None:
        super().__init__()
        require_positive(in_features=in_features, out_channels=out_channels)
        self.in_features, self.out_channels = in_features, out_channels
        self.target = make_basis(
            basis, Box(out_domain), modes, kernel_width, prior, smoothness=smoothness
        )
        self.bias_scale = self.target.synthesis_gain**-0.5
        shape = (out_channels, self.target.size)
        self.weights = GaussianWeights(
            (in_features, *shape),
            in_features * self.target.synthesis_gain,
            shape if bias else None,
            prior,
        )

    def forward(self, values: Tensor, queries: Points) -> Tensor:
        """Evaluate the function of each vector.

        Args:
            values: The vectors, `[batch, in_features]`.
            queries: A tuple of axes for a grid, or else `[points, dim]` or `[batch, points, dim]`.

        Returns:
            The functions, `[batch, out_channels, *queries]`.
        """
        if values.shape[1:] != (self.in_features,):
            raise ValueError(f"Expected [batch, {self.in_features}], not {list(values.shape)}")
        weight, bias = self.weights.scaled()
        values = as_real(values, weight.dtype)
        coefficients = (values @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        if bias is not None:
            coefficients = coefficients + self.bias_scale * bias
        return self.target.synthesize(coefficients, queries)

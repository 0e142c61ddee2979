"""Function to vector."""

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.functions.bases import BasisName, Modes, make_basis
from zoo.layers.functions.sampling import Box, Domain, Points, Weights, as_real, require_channels
from zoo.layers.gaussian import GaussianWeights, Prior


class FunctionalLayer(nn.Module):
    """Maps a function f to a vector, y = mean over s of w(s) f(s), plus b.

    The weight is an expansion in a basis, w(s) = sum_j W_j phi_j(s).

    Args:
        in_channels: Channels of the input function.
        out_features: Length of the output vector.
        domain: The input's (low, high) for each axis.
        basis: "cosine", "sine", "fourier" (periodic), "legendre", or "mlp" for an MLP of s.
        modes: Basis functions along each axis.
        degree: A grid without weights is integrated as its interpolant of this degree.
        kernel_width: Hidden units of the MLP, for `basis="mlp"`.
        bias: Whether to add b.
        prior: The weights' distribution.

    Example:
        >>> zoo.layers.FunctionalLayer(2, 8)(torch.randn(5, 2, 100)).shape
        torch.Size([5, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_features: int,
        domain: Domain = ((0, 1),),
        *,
        basis: BasisName = "cosine",
        modes: Modes = 12,
        degree: int = 1,
        kernel_width: int = 32,
        bias: bool = True,
        prior: Prior = Prior(),
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_features=out_features)
        self.in_channels, self.out_features = in_channels, out_features
        self.source = make_basis(basis, Box(domain), modes, kernel_width, prior, degree)
        self.weights = GaussianWeights(
            (out_features, in_channels, self.source.size),
            in_channels * self.source.analysis_gain,
            (out_features,) if bias else None,
            prior,
        )

    def forward(
        self, values: Tensor, points: Points | None = None, weights: Weights | None = None
    ) -> Tensor:
        """Integrate a function against the weights.

        Args:
            values: The function, `[batch, in_channels, *grid]` or `[batch, in_channels, points]`.
            points: Where it is known: a tuple of axes for a grid, or else `[points, dim]` or
                `[batch, points, dim]`. By default it is a uniform grid over the domain.
            weights: A quadrature weight for each point, with or without an axis of the batch.

        Returns:
            The vectors, `[batch, out_features]`.
        """
        weight, bias = self.weights.scaled()
        coefficients = self.source.analyze(as_real(values, weight.dtype), points, weights)
        require_channels(coefficients, self.in_channels)
        return nn.functional.linear(coefficients.flatten(1), weight.flatten(1), bias)

"""The Fourier neural operator of Li et al. (2021), as a peer of the other function machines."""

import math

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.functions import OperatorLayer
from zoo.layers.functions.bases import Modes
from zoo.layers.functions.pointwise import CoordinatesName, InputFunction, OwnPoints, Pointwise
from zoo.layers.functions.sampling import Box, Domain, Points, Weights
from zoo.layers.gaussian import Parameterization, Prior
from zoo.models.registry import register


@register("fno")
class FNO(nn.Module):
    """The Fourier neural operator: layers h -> gelu(w * h + U h), between two pointwise networks.

    w * h is a convolution over the lowest frequencies, and U is pointwise. The last layer has no
    activation. It maps `[batch, in_channels, *points]` to `[batch, out_channels, *points]`: since
    U needs the input at each output point, it takes no other queries.

    Args:
        in_channels: Channels of the input function.
        out_channels: Channels of the output function.
        domain: The (low, high) of each axis.
        width: Channels of the hidden functions.
        depth: Number of Fourier layers.
        modes: Real Fourier functions along each axis: the paper's 12 frequencies are 23. That is
            the default, and in a recipe no more than the training points hold.
        padding: For data that is not periodic, the period exceeds the domain by this share.
            The gap is bridged linearly, where the paper's authors put zeros.
        coordinates: The channels that tell the network where it is: "plain", "periodic",
            "symmetric" or "none".
        parameterization: "ntk" scales in the forward pass, and "mup" keeps one rate at any width.
        w_std: Initial standard deviation of the weights, times the root of their fan-in.
        b_std: Initial standard deviation of the biases.

    Example:
        >>> model = zoo.models.FNO(1, 2, domain=((0, 1), (0, 1)), modes=7, padding=0.125)
        >>> model(torch.randn(5, 1, 32, 32)).shape
        torch.Size([5, 2, 32, 32])
    """

    view = "grid"
    default_modes = 23
    ends_in_expansion = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        domain: Domain = ((0, 1),),
        width: int = 32,
        depth: int = 4,
        modes: Modes | None = None,
        padding: float = 0.0,
        coordinates: CoordinatesName = "plain",
        parameterization: Parameterization = "standard",
        w_std: float = 0.6,
        b_std: float = 0.1,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        if not 0 <= padding < math.inf:
            raise ValueError(f"padding must be finite and not negative, not {padding}")
        prior = Prior(parameterization, w_std, b_std)
        period = [(low, high + padding * (high - low)) for low, high in Box(domain).bounds]
        modes = self.default_modes if modes is None else modes
        self.is_periodic = not padding
        self.points = OwnPoints(domain)
        self.input = InputFunction(in_channels, domain, coordinates)
        self.lift = Pointwise(self.input.out_channels, width, prior, precise=True)
        self.convolutions = nn.ModuleList(
            OperatorLayer(
                width,
                width,
                period,
                basis="fourier",
                modes=modes,
                mixing="convolution",
                bias=False,
                prior=prior,
            )
            for _ in range(depth)
        )
        self.skips = nn.ModuleList(Pointwise(width, width, prior) for _ in range(depth))
        self.activation = nn.GELU()
        self.project = nn.Sequential(
            Pointwise(width, 2 * width, prior), nn.GELU(), Pointwise(2 * width, out_channels, prior)
        )

    def forward(
        self,
        values: Tensor,
        points: Points | None = None,
        queries: Points | None = None,
        weights: Weights | None = None,
    ) -> Tensor:
        """Map [batch, in_channels, *points] to [batch, out_channels, *points]."""
        points = self.points(values, points, queries)
        hidden = self.lift(self.input(values, points, weights))
        for index, (convolution, skip) in enumerate(
            zip(self.convolutions, self.skips, strict=True)
        ):
            hidden = self.activation(hidden) if index else hidden
            hidden = convolution(hidden, points, None, weights) + skip(hidden)
        return self.project(hidden)

"""The deep residual operator network: the function machine to use in earnest."""

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.functions import OperatorLayer
from zoo.layers.functions.bases import BasisName, Modes
from zoo.layers.functions.mixing import MixingName
from zoo.layers.functions.pointwise import (
    CoordinatesName,
    HiddenGrid,
    InputFunction,
    OutputPoints,
    Pointwise,
    Resampled,
)
from zoo.layers.functions.sampling import Box, Domain, Points, Weights
from zoo.layers.gaussian import Parameterization, Prior
from zoo.models.registry import register


@register("operator-network")
class OperatorNetwork(nn.Module):
    """A deep neural operator: residual blocks, and then one operator layer to the queries.

    It maps `[batch, in_channels, *points]` to `[batch, out_channels, *queries]`.
    It appends coordinates, lifts to `width` channels, and applies blocks
    h + V gelu(T h + U h) / sqrt(depth), with an operator layer T and pointwise maps U and V.
    The blocks work at the input's points, or at `nodes`. Only the last operator layer and the
    pointwise decoder see the queries, so the answer at one query is smooth and does not depend on
    the others.

    With the "fourier" basis, "convolution" and no coordinates, it commutes with shifts. With
    "symmetric" mixing and coordinates, it commutes with a square's reflections and swaps, but for
    the bias function.

    Args:
        in_channels: Channels of the input function.
        out_channels: Channels of the output function.
        domain: The input's (low, high) for each axis.
        out_domain: The output's (low, high) for each axis, by default the same.
        width: Channels of the hidden functions.
        depth: Number of residual blocks. With no blocks and no decoder the network is affine.
        basis: "cosine", "sine", "fourier" (periodic), "legendre", or "mlp" for an MLP of (t, s).
        modes: Basis functions along each axis of the input.
            By default 12, and in a recipe no more than the training points hold.
        mixing: The blocks' form: "dense", "diagonal", "axial", "symmetric", "convolution" or
            "radial".
        out_basis: The output's basis, by default the same.
        out_modes: Basis functions along each axis of the output, by default the same.
        out_mixing: The last operator layer's form. By default it is the blocks', or "dense" where
            there are none or the output has another domain. All but "dense" keep each mode, and so
            read their input in the output's basis.
        decoder: Whether a pointwise MLP follows the last operator layer. Without it, and with
            a dense or diagonal `out_mixing`, the twin's Gram matrix splits by output mode.
        coordinates: The channels that tell the network where it is: "plain", "periodic",
            "symmetric" (alike under the box's reflections and swaps of axes) or "none", which
            also drops the bias function. By default "periodic" for "fourier", and else "plain".
        degree: A grid without weights is integrated as its interpolant of this degree.
        smoothness: Each operator layer damps mode k by (1 + k)^-smoothness along each axis.
        kernel_width: Hidden units of each weight function, for `basis="mlp"`.
        parameterization: "ntk" scales in the forward pass, and "mup" keeps one rate at any width.
        w_std: Initial standard deviation of the weights, times the root of their fan-in.
        b_std: Initial standard deviation of the biases.
        nodes: The blocks work on a grid of their own, with so many nodes along each axis, on which
            the input is projected. Their cost and their answer then no longer depend on the points,
            and finer detail is lost. Masked points count as the mean.
        out_smoothness: The last operator layer's `smoothness`, by default the same.
        gated: Each block multiplies its activation by a second linear term, as a gated linear unit
            does. That suits equations with products, and doubles a block's weights.

    Example:
        >>> model = zoo.models.OperatorNetwork(1, 2)
        >>> model(torch.randn(5, 1, 32), queries=(torch.linspace(0, 1, 100),)).shape
        torch.Size([5, 2, 100])
    """

    view = "grid"
    default_modes = 12

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        domain: Domain = ((0, 1),),
        out_domain: Domain | None = None,
        width: int = 32,
        depth: int = 4,
        basis: BasisName = "cosine",
        modes: Modes | None = None,
        mixing: MixingName = "axial",
        out_basis: BasisName | None = None,
        out_modes: Modes | None = None,
        out_mixing: MixingName | None = None,
        decoder: bool = True,
        coordinates: CoordinatesName | None = None,
        degree: int = 1,
        smoothness: float = 0.0,
        kernel_width: int = 32,
        parameterization: Parameterization = "standard",
        w_std: float = 1.0,
        b_std: float = 0.1,
        nodes: int | None = None,
        out_smoothness: float | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        require_positive(width=width)
        modes = self.default_modes if modes is None else modes
        if not isinstance(depth, int) or depth < 0:
            raise ValueError(f"depth must be an integer, 0 or more, not {depth!r}")
        prior = Prior(parameterization, w_std, b_std)
        out_domain = domain if out_domain is None else out_domain
        if out_mixing is None:
            same_domain = Box(out_domain).bounds == Box(domain).bounds
            out_mixing = mixing if same_domain and depth else "dense"
        out_basis, out_modes = out_basis or basis, modes if out_modes is None else out_modes
        keeps_modes = out_mixing != "dense"
        self.grid = None
        if nodes is not None:
            self.output_points = OutputPoints(domain, out_domain)
            self.grid = HiddenGrid(Box(domain).dim, basis, modes, nodes)
            self.resampled = Resampled(domain, basis == "fourier", nodes, degree)
            domain, degree = self.grid.domain, 0

        def operator(channels: int, **arguments: object) -> OperatorLayer:
            return OperatorLayer(
                width,
                channels,
                domain,
                degree=degree,
                kernel_width=kernel_width,
                prior=prior,
                **arguments,  # type: ignore[arg-type]
            )

        if coordinates is None:
            coordinates = "periodic" if basis == "fourier" else "plain"
        self.input = InputFunction(in_channels, domain, coordinates)
        self.lift = Pointwise(self.input.out_channels, width, prior, precise=True)
        self.blocks = nn.ModuleList(
            ResidualBlock(
                operator(
                    2 * width if gated else width,
                    basis=basis,
                    modes=modes,
                    mixing=mixing,
                    smoothness=smoothness,
                    bias=False,
                ),
                depth**-0.5,
                prior,
                gated,
            )
            for _ in range(depth)
        )
        self.head = operator(
            width if decoder else out_channels,
            out_domain=out_domain,
            basis=out_basis if keeps_modes else basis,
            modes=out_modes if keeps_modes else modes,
            out_basis=out_basis,
            out_modes=out_modes,
            mixing=out_mixing,
            smoothness=smoothness if out_smoothness is None else out_smoothness,
            bias=coordinates != "none",
        )
        self.decoder = nn.Sequential()
        if decoder:
            self.decoder.extend([nn.GELU(), Pointwise(width, out_channels, prior)])

    def forward(
        self,
        values: Tensor,
        points: Points | None = None,
        queries: Points | None = None,
        weights: Weights | None = None,
    ) -> Tensor:
        """Map [batch, in_channels, *points] to [batch, out_channels, *queries]."""
        if self.grid is not None:
            queries = self.output_points(values, points, queries)
            values = self.resampled(values, points, weights, self.grid.points)
            points, weights = self.grid.points, None
        hidden = self.lift(self.input(values, points, weights))
        for block in self.blocks:
            hidden = block(hidden, points, weights)
        return self.decoder(self.head(hidden, points, queries, weights))


class ResidualBlock(nn.Module):
    """h + scale * V gelu(T h + U h), with an operator layer T and pointwise maps U and V.

    If it is gated, T h + U h has two halves a and b, and gelu(a) * b takes the activation's place.
    """

    def __init__(
        self, operator: OperatorLayer, scale: float, prior: Prior, gated: bool = False
    ) -> None:
        super().__init__()
        width = operator.in_channels
        self.operator, self.scale, self.gated = operator, scale, gated
        self.local = Pointwise(width, operator.out_channels, prior)
        self.activation = nn.GELU()
        self.project = Pointwise(width, width, prior)

    def forward(self, hidden: Tensor, points: Points | None, weights: Weights | None) -> Tensor:
        update = self.operator(hidden, points, None, weights) + self.local(hidden)
        if self.gated:
            gate, linear = update.chunk(2, 1)
            return hidden + self.scale * self.project(self.activation(gate) * linear)
        return hidden + self.scale * self.project(self.activation(update))

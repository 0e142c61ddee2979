"""The motion of a scene and of the objects in it, between two scans."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from zoo.data.batches import PyGData
from zoo.errors import NoTwinError, require_positive
from zoo.layers.gaussian import Prior
from zoo.layers.points.blocks import Norm, Step, activate, linear
from zoo.layers.points.conv import RELU_PRIOR, ContinuousConv
from zoo.layers.points.proposals import FEATURES, Proposals, Proposer, ReadProposals
from zoo.layers.precision import widened
from zoo.models.registry import register

_WINDOW_METRES = 0.3
_SUREST = 30


@register("pccn-object-flow")
class PCCNObjectFlow(nn.Module):
    """Estimates the scene flow between two scans of a scene in which rigid objects move.

    The input and the output are those of `PCCNFlow`. The z axis must be up.

    Geometry without weights finds the scene's rigid motion r, and for clusters of points some
    candidate motions s_c beside it. A network of continuous convolutions looks at each candidate,
    and corrects the log odds l_c that a point follows it. The flow of the point is

        r + sum_c exp(l_c) s_c / (1 + sum_c exp(l_c)).

    The geometry is the model's `transform`, and runs on the CPU. It thins both scans to voxels of
    15 cm and registers them by robust ICP. It clusters what stands above the ground, searches each
    cluster's level shifts, and refines up to three. A logistic rule gives these their first odds.

    The sensor may turn by up to 15 degrees. Objects move level, by 5 cm or more, and are at most
    18 m long and 5 m high. One that touches a hedge or a wall along its length may be missed.
    The twin is by Monte Carlo. It starts from random networks, which are nearly the logistic rule.

    Args:
        in_channels: Features of a point, which may be 0.
        out_features: Components of the flow, which must be 3.
        dim: Coordinates of a point, which must be 3.
        width: Channels of the features.
        depth: Blocks, each of a convolution and of means over a candidate and over a voxel.
        k: Points in a window.
        kernel_width: Hidden units of each kernel's MLP.
        reach: The farthest that an object moves beside the scene, in metres.
        metre: The length of a metre in the positions' unit: 1000 for millimetres. A smaller one
            suits a smaller scene.
        norm: Normalisation before each ReLU. "plain-layer" is LayerNorm without gain and bias.
        prior: Distribution of the weights.

    Example:
        >>> from torch_geometric.data import Data
        >>> scan = torch.rand(500, 3) * torch.tensor([20, 20, 2])
        >>> zoo.models.PCCNObjectFlow(0)(Data(pos=scan, next_pos=scan + 0.1)).shape
        torch.Size([500, 3])
    """

    view = "points"

    def __init__(
        self,
        in_channels: int,
        out_features: int = 3,
        dim: int = 3,
        width: int = 32,
        depth: int = 2,
        k: int = 8,
        kernel_width: int = 4,
        reach: float = 3.5,
        metre: float = 1.0,
        norm: Norm = "plain-layer",
        prior: Prior = RELU_PRIOR,
    ) -> None:
        super().__init__()
        if (dim, out_features) != (3, 3):
            raise ValueError(f"Motion needs dim=3 and out_features=3, not {dim} and {out_features}")
        require_positive(width=width, depth=depth, kernel_width=kernel_width)
        self.transform = Proposer(k, float(reach), float(metre), in_channels)
        self.geometry = ReadProposals(self.transform)
        self.lift = linear(FEATURES + in_channels + 1, width, prior, precise=True)
        self.blocks = nn.ModuleList(
            _Block(width, k, kernel_width, norm, prior) for _ in range(depth)
        )
        # A small last layer: training starts from the geometry's own odds.
        small = Prior(prior.parameterization, 0.1, 0.0)
        self.head = nn.Sequential(activate(norm, width), linear(width, 1, small))

    def forward(self, data: PyGData) -> Tensor:
        if isinstance(data, torch.fx.Proxy):
            raise NoTwinError(
                "No exact twin for PCCNObjectFlow: its choice among motions has no exact rule."
            )
        rows: Proposals = self.geometry(data)
        h = self.lift(F.pad(rows.x, (0, 1), value=1))
        for block in self.blocks:
            h = block(h, rows)
        odds = (rows.logit[:, None] + 4 * widened(self.head(h))).clamp(max=_SUREST).exp()
        sums = _sums(odds * F.pad(rows.shift, (0, 1), value=1), rows.voxel)
        return rows.rigid + (sums[:, :3] / (1 + sums[:, 3:])).index_select(0, rows.parent)


class _Block(nn.Module):
    """A row learns of its neighbours, its whole candidate, and its voxel's other candidates."""

    def __init__(self, width: int, k: int, kernel_width: int, norm: Norm, prior: Prior) -> None:
        super().__init__()
        conv = ContinuousConv(
            width, width, k=k, hidden=kernel_width, scale=_WINDOW_METRES, bias=False, prior=prior
        )
        self.convolve, self.activate = Step(conv, norm), activate(norm, width)
        self.mix = nn.Sequential(
            linear(3 * width, width, prior), nn.ReLU(), linear(width, width, prior)
        )

    def forward(self, h: Tensor, rows: Proposals) -> Tensor:
        h = h + self.convolve(h, rows.place, rows.place, rows.window)
        own = widened(self.activate(h))
        means = [
            (
                _sums(own, group) / _sums(torch.ones_like(own[:, :1]), group).clamp(min=1)
            ).index_select(0, group)
            for group in (rows.candidate, rows.voxel)
        ]
        return h + self.mix(torch.cat([own, *means], 1))


def _sums(x: Tensor, group: Tensor) -> Tensor:
    """Each group's sum, in the row that names the group."""
    if torch.compiler.is_exporting():  # ONNX Runtime's threads race on index_add's repeated rows
        return torch.zeros_like(x).scatter_add(0, group[:, None].expand_as(x), x)
    return torch.zeros_like(x).index_add(0, group, x)

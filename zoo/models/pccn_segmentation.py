"""A U-Net of continuous convolutions that labels every point."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.data.batches import PyGData
from zoo.errors import require_positive
from zoo.layers.gaussian import Prior
from zoo.layers.points.blocks import Gather, Norm, activate, linear
from zoo.layers.points.contraction import outwards, turned
from zoo.layers.points.conv import RELU_PRIOR
from zoo.layers.points.pyramid import Anchor, Geometry, Pyramid, Voxels
from zoo.layers.points.unet import UNet
from zoo.models.registry import register


@register("pccn-segmentation")
class PCCNSegmentation(nn.Module):
    """Labels every point, by a U-Net of continuous convolutions on the centroids of voxel grids.

    It maps a PyG `Data` or `Batch` with `pos`, `[points, dim]`, and `x`, `[points, in_channels]`,
    to `[points, out_features]`, in the order of the input.

    It has an infinite-width twin with a norm other than "batch", no dropout and the full form.

    Map coordinates are centred for float32 by a common multiple of the `voxels`, which leaves the
    grids in place. Choose sizes that have one within 10,000 finest cells, as doubling sizes do.

    Args:
        in_channels: Features of a point, which may be 0.
        out_features: Number of classes.
        dim: Coordinates of a point.
        width: Channels of the first level. Level n has (n + 1) / 2 times as many.
        voxels: Cell size at each level, in the units of the positions. The default suits street
            scenes in metres.
        k: Points in a window.
        kernel_width: Hidden units of each kernel's MLP.
        separable: Use the separable form of the convolutions.
        norm: Normalisation before each ReLU. "plain-layer" is LayerNorm without gain and bias.
        dropout: Share of the last features that training drops.
        descriptors: Add fixed measures of local shape to the features, such as flatness and height
            above the lowest neighbour. The last axis is taken to be up.
        prior: Distribution of the weights.
        anchor: The grids are fixed at the "origin" of the coordinates, so that no point moves the
            cells of another. With "corner" they start at each cloud's lowest corner, and the output
            ignores translation.
        radius: A window ends so many of its level's cells away. That bounds what a point sees, and
            with 2 or 3 a GPU finds the windows itself.
        point_head: The last layer also sees each point's own features and its place in its voxel.
            Without it, the points of one finest voxel share their output, and the twin takes less
            time and memory.
        radial: For single scans with their sensor at the origin: kernels turn with the direction
            from it, as in `ContinuousConv`. `SemanticKITTI` serves such scans, and `LabelledScans`
            does not.
    """

    view = "points"

    def __init__(
        self,
        in_channels: int,
        out_features: int,
        dim: int = 3,
        width: int = 32,
        voxels: Sequence[float] = (0.25, 0.6, 1.5, 4.0),
        k: int = 12,
        kernel_width: int = 8,
        separable: bool = False,
        norm: Norm = "plain-layer",
        dropout: float = 0.0,
        descriptors: bool = True,
        prior: Prior = RELU_PRIOR,
        anchor: Anchor = "origin",
        radius: float | None = None,
        point_head: bool = False,
        radial: bool = False,
    ) -> None:
        super().__init__()
        require_positive(out_features=out_features, width=width, kernel_width=kernel_width)
        sizes = tuple(map(float, voxels))
        self.transform = Voxels(k, ("",), sizes, descriptors, anchor, radius, radial)
        self.geometry = Geometry(self.transform, in_channels, dim)
        self.unet = UNet(
            self.geometry.out_channels, width, voxels, norm, prior,
            dim=dim, k=k, hidden=kernel_width, separable=separable, radial=radial,
        )  # fmt: skip
        drop = [nn.Dropout(dropout)] if dropout else []
        self.head = nn.Sequential(activate(norm, width), *drop, linear(width, out_features, prior))
        self.to_points = Gather()
        self.point_lift = None
        if point_head:
            self.point_lift = linear(in_channels + 1 + dim, width, prior, precise=True)

    def forward(self, data: PyGData) -> Tensor:
        pyramid = self.geometry(data)
        h = self.unet(pyramid.x, pyramid)[1]
        if self.point_lift is None:
            return self.to_points(self.head(h), pyramid.parent[1])
        own = self.point_lift(self._point_features(pyramid))
        return self.head(self.to_points(h, pyramid.parent[1]) + own)

    def _point_features(self, pyramid: Pyramid) -> Tensor:
        """Each point's features, and its offset from its voxel's centroid in half cells."""
        assert pyramid.inputs is not None
        offsets = pyramid.pos[0] - pyramid.pos[1].index_select(0, pyramid.parent[1])
        if self.transform.radial:
            offsets = turned(offsets, outwards(pyramid.pos[0]))
        offsets = offsets * (2 / self.transform.sizes[0])
        return torch.cat([pyramid.inputs, offsets.type_as(pyramid.inputs)], 1)

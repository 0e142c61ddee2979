"""The motion of every point between two scans."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.data.batches import PyGData
from zoo.errors import NoTwinError, require_positive
from zoo.internals.compiler import uncompiled
from zoo.layers.gaussian import Prior
from zoo.layers.points.blocks import Norm, Step, activate, linear, mean_by, sizes_of
from zoo.layers.points.conv import RELU_PRIOR, ContinuousConv
from zoo.layers.points.matching import Match, SoftMatch, fit_rigid
from zoo.layers.points.pyramid import Geometry, Pyramid, Voxels
from zoo.layers.points.search import find_neighbours
from zoo.layers.points.unet import UNet
from zoo.layers.precision import full_precision, widened
from zoo.models.registry import register
from zoo.runtime.documents import Keywords


class _Scan(NamedTuple):
    """One level of a scan, with positions about the centre of the first scan."""

    x: Tensor
    pos: Tensor
    batch: Tensor


class _Motion(NamedTuple):
    rotation: Tensor
    translation: Tensor

    def shifts(self, pos: Tensor, batch: Tensor) -> Tensor:
        turned = (self.rotation.index_select(0, batch) * pos[:, None]).sum(2)
        return turned - pos + self.translation.index_select(0, batch)

    def then(self, rotation: Tensor, translation: Tensor) -> "_Motion":
        turned = (rotation @ self.translation[..., None])[..., 0]
        return _Motion(rotation @ self.rotation, turned + translation)


@register("pccn-flow")
class PCCNFlow(nn.Module):
    """Estimates the scene flow between two scans, which a PyG `Data` or `Batch` holds.

    The output, `[points, 3]`, is each point's position in the second scan's frame minus that in
    the first.

    Continuous convolutions describe both scans. From the coarsest level to the finest, the first
    scan is matched softly with the second, and a rigid motion is fitted to the matches. A U-Net
    over what is then still out of place adds each point's own motion. The second scan is
    `next_pos`, `next_x` and, in a batch, `next_pos_batch`. Its twin is by Monte Carlo.

    All of it is differentiable, and it assumes no vertical axis and no rigid objects. It starts as
    a robust registration, so untrained it already finds the sensor's motion. From KITTI's real
    pairs alone it learns no moving object, even at 30 times their weight in the loss.

    Args:
        in_channels: Features of a point, which may be 0.
        out_features: Components of the flow, which must be 3.
        dim: Coordinates of a point, which must be 3.
        width: Channels of the features.
        voxels: Cell size at each level, in the units of the positions. The coarsest should be
            about as large as the largest motion.
        iterations: Rounds of matching and fitting at each level.
        fit_points: About this many points of a scan, at most, are matched in a round.
        k: Points in a window.
        kernel_width: Hidden units of each kernel's MLP.
        norm: Normalisation before each ReLU. "plain-layer" is LayerNorm without gain and bias.
        residual: Add each point's own motion. Without it the scene moves as one rigid body.
        prior: Distribution of the weights.
    """

    view = "points"

    def __init__(
        self,
        in_channels: int,
        out_features: int = 3,
        dim: int = 3,
        width: int = 16,
        voxels: Sequence[float] = (0.4, 1.0, 2.5),
        iterations: int = 2,
        fit_points: int = 1500,
        k: int = 12,
        kernel_width: int = 8,
        norm: Norm = "plain-layer",
        residual: bool = True,
        prior: Prior = RELU_PRIOR,
    ) -> None:
        super().__init__()
        if (dim, out_features) != (3, 3):
            raise ValueError(f"Motion needs dim=3 and out_features=3, not {dim} and {out_features}")
        require_positive(
            width=width, iterations=iterations, fit_points=fit_points, kernel_width=kernel_width
        )
        self.transform = Voxels(k, ("", "next_"), tuple(map(float, voxels)), anchor="corner")
        self.geometry = Geometry(self.transform, in_channels, dim)
        self.iterations, self.fit_points = iterations, fit_points
        options: Keywords = {"k": k, "hidden": kernel_width}
        self.lift = linear(self.geometry.out_channels, width, prior, precise=True)
        self.encode = nn.ModuleList(
            Step(
                ContinuousConv(width, width, scale=1.5 * size, bias=False, prior=prior, **options),
                norm,
            )
            for size in [voxels[0], *voxels[:-1]]
        )
        self.describe = nn.ModuleList(activate(norm, width) for _ in voxels)
        self.match = nn.ModuleList(SoftMatch(width, kernel_width, prior) for _ in voxels)
        self.own_motion = None
        if residual:
            self.own_motion = _OwnMotion(width, voxels, norm, prior, options)

    def forward(self, data: PyGData) -> Tensor:
        if isinstance(data, torch.fx.Proxy):
            raise NoTwinError(
                "No twin for PCCNFlow: soft matching and the rigid fit have no infinite-width rule."
            )
        first, second = self.geometry(data), self.geometry(data, "next_")
        # Centred in their own precision, map coordinates keep their centimetres in the network's.
        centre = mean_by(first.pos[1], first.batch[1], first.clouds)
        scans, next_scans = self._describe(first, centre), self._describe(second, centre)
        motion = self._rigid_motion(scans, next_scans, centre.shape[0])
        pos = (first.pos[0] - centre[first.batch[0]]).to(first.x.dtype)
        flow = motion.shifts(pos, first.batch[0])
        if self.own_motion is None:
            return flow
        own = self.own_motion(scans[1], next_scans[1], motion, first)
        return flow + own.index_select(0, first.parent[1])

    def _describe(self, pyramid: Pyramid, centre: Tensor) -> dict[int, _Scan]:
        scans, h = {}, self.lift(pyramid.x)
        for level, (encode, describe) in enumerate(zip(self.encode, self.describe, strict=True), 1):
            pos, batch = pyramid.pos[level], pyramid.batch[level]
            if level == 1:
                h = h + encode(h, pos, pos, pyramid.within[1])
            else:
                h = encode(h, pyramid.pos[level - 1], pos, pyramid.down[level])
            scans[level] = _Scan(describe(h), (pos - centre[batch]).to(pyramid.x.dtype), batch)
        return scans

    @uncompiled  # every round searches for neighbours
    def _rigid_motion(
        self, scans: dict[int, _Scan], next_scans: dict[int, _Scan], clouds: int
    ) -> _Motion:
        zero = scans[1].pos.new_zeros(clouds, 3)
        motion = _Motion(torch.diag_embed(zero + 1), zero)
        for level in reversed(scans):
            for turn in range(self.iterations):
                scan = _thinned(scans[level], clouds, self.fit_points, turn)
                motion = self._refine(motion, scan, next_scans[level], level)
        return motion

    def _refine(self, motion: _Motion, scan: _Scan, next_scan: _Scan, level: int) -> _Motion:
        size, k = self.transform.sizes[level - 1], self.transform.k
        moved, match = _match(self.match[level - 1], scan, next_scan, motion, size, k)
        with full_precision(moved):
            reach = 10 * self.transform.sizes[-1]  # a unit in which turning and shifting compare
            shifts, clouds = match.shift * (size / reach), motion.translation.shape[0]
            rotation, translation = fit_rigid(
                moved / reach, shifts, match.information, scan.batch, clouds
            )
            return motion.then(rotation, translation * reach)


class _OwnMotion(nn.Module):
    """What the rigid motion leaves unexplained, at the finest level."""

    def __init__(
        self, width: int, voxels: Sequence[float], norm: Norm, prior: Prior, options: Keywords
    ) -> None:
        super().__init__()
        self.size, self.k = voxels[0], options["k"]
        self.match = SoftMatch(width, options["hidden"], prior)
        self.unet = UNet(width + 6, width, voxels, norm, prior, **options)
        still = Prior(prior.parameterization, 0.1, 0.0)
        self.head = nn.Sequential(activate(norm, width), linear(width, 4, still))

    def forward(self, scan: _Scan, next_scan: _Scan, motion: _Motion, pyramid: Pyramid) -> Tensor:
        fixed = _Motion(motion.rotation.detach(), motion.translation.detach())
        _, match = _match(self.match, scan, next_scan, fixed, self.size, self.k)
        pull = (match.information * match.shift[:, None]).sum(2) / 10
        h = self.unet(torch.cat([match.features, match.shift, pull], 1), pyramid)[1]
        own, moves = widened(self.head(h)).split(3, dim=1)
        # Most points stand still, and a gate that starts nearly shut lets theirs be zero.
        return own * torch.sigmoid(4 * moves - 2)


@uncompiled
def _match(
    layer: nn.Module, scan: _Scan, next_scan: _Scan, motion: _Motion, size: float, k: int
) -> tuple[Tensor, Match]:
    moved = scan.pos + motion.shifts(scan.pos, scan.batch)
    neighbours = find_neighbours(next_scan.pos, next_scan.batch, moved, scan.batch, k=k)
    offsets = (next_scan.pos[neighbours] - moved[:, None]) / size
    offsets = offsets.masked_fill(neighbours[..., None] < 0, 0)
    return moved, layer(scan.x, next_scan.x, offsets, neighbours)


def _thinned(scan: _Scan, clouds: int, count: int, turn: int) -> _Scan:
    """Every n-th point of each cloud, whatever else is in the batch; other ones at each turn."""
    sizes = sizes_of(scan.batch, clouds)
    place = (
        torch.arange(scan.batch.shape[0], device=sizes.device)
        - (sizes.cumsum(0) - sizes)[scan.batch]
    )
    stride = ((sizes + count - 1) // count)[scan.batch]
    rows = ((place + turn) % stride == 0).nonzero()[:, 0]
    return _Scan(*(part.index_select(0, rows) for part in scan))

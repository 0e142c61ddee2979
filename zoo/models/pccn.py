"""A shape classifier of continuous convolutions."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from zoo.data.batches import PyGData
from zoo.errors import require_positive
from zoo.internals.compiler import uncompiled
from zoo.layers.gaussian import Prior
from zoo.layers.points.blocks import MaxPool, MeanPool, Norm, Step, activate, linear
from zoo.layers.points.conv import RELU_PRIOR, ContinuousConv
from zoo.layers.points.pyramid import FarthestPoints, Geometry
from zoo.layers.points.surfaces import SurfacePoints, WindowShapes
from zoo.models.registry import register


@register("pccn")
class PCCN(nn.Module):
    """Classifies point clouds by parametric continuous convolutions (Wang et al., 2018).

    It convolves a cloud onto ever fewer of its points, and pools the last. It maps a PyG `Data` or
    `Batch` with `pos`, `[points, dim]`, and `x`, `[points, in_channels]`, to
    `[clouds, out_features]`.

    It has an infinite-width twin with `pooling="mean"`, a norm other than "batch", no dropout and
    the full form.

    The output ignores the points' order and the cloud's position. `model.transform` builds a
    cloud's levels and windows: make it the last transform of a data set of your own, so that the
    loader's workers do that. The network builds them itself where they are missing or out of date.

    Args:
        in_channels: Features of a point, which may be 0. The network adds the coordinates.
        out_features: Number of classes.
        dim: Coordinates of a point.
        width: Channels of the first level. Each further level doubles them, up to four times this.
        points: Points at each level, chosen by farthest-point sampling.
        blocks: Residual convolutions within each level. By default there are none.
        k: Points in a window.
        kernel_width: Hidden units of each kernel's MLP.
        separable: Use the separable form of the convolutions.
        norm: Normalisation before each ReLU. "plain-layer" is LayerNorm without gain and bias.
        pooling: Over a level's points: their mean, or their maximum beside it.
        pooled_levels: The head sees this many of the last levels.
        dropout: Share of the head's features that training drops.
        normalize: Scale each cloud into the unit ball. Turn it off where size tells the class,
            and then give clouds a radius of about 1.
        robust: For surfaces in three dimensions. Pass over stray points, take the centre and the
            size from an even sample, and add each first window's normal and spread as features.
            A point is stray without two others within 0.3 of the root mean square radius, or
            further in a cloud of under 1,024 points.
        own_frame: With `robust`, turn each cloud into axes of its own, so that no rotation changes
            the output. They follow the normals of its faces, which a missing part barely moves. It
            cannot tell mirror images apart, and does not turn the features `x`.
        prior: Distribution of the weights.

    Example:
        >>> from torch_geometric.data import Data
        >>> zoo.models.PCCN(0, 10).eval()(Data(pos=torch.rand(512, 3))).shape
        torch.Size([1, 10])
    """

    view = "points"

    def __init__(
        self,
        in_channels: int,
        out_features: int,
        dim: int = 3,
        width: int = 32,
        points: Sequence[int] = (256, 96, 32, 16),
        blocks: Sequence[int] | None = None,
        k: int = 16,
        kernel_width: int = 8,
        separable: bool = False,
        norm: Norm = "batch",
        pooling: Literal["mean", "max-mean"] = "max-mean",
        pooled_levels: int = 1,
        dropout: float = 0.0,
        normalize: bool = True,
        prior: Prior = RELU_PRIOR,
        robust: bool = False,
        own_frame: bool = False,
    ) -> None:
        super().__init__()
        require_positive(out_features=out_features, width=width, kernel_width=kernel_width)
        require_positive(pooled_levels=pooled_levels)
        blocks = [0] * len(points) if blocks is None else blocks
        if len(blocks) != len(points) or min(blocks, default=0) < 0:
            raise ValueError(f"blocks must be {len(points)} counts, as points is, not {blocks}")
        if pooling not in ("mean", "max-mean"):
            raise ValueError(f"pooling must be 'mean' or 'max-mean', not {pooling!r}")
        if robust and dim != 3:
            raise ValueError(f"robust is for surfaces in three dimensions, and dim is {dim}")
        if own_frame and not robust:
            raise ValueError("own_frame needs robust=True, which finds the faces' normals")
        levels = k, ("",), tuple(points), tuple(map(bool, blocks)), normalize
        self.transform = SurfacePoints(*levels, own_frame) if robust else FarthestPoints(*levels)
        self.geometry = Geometry(self.transform, in_channels, dim)

        def step(fan_in: int, fan_out: int, among: int) -> Step:
            # A window's radius among that many points of a surface in the unit ball.
            scale = 0.7 * math.sqrt(min(k / among, 1))
            conv = ContinuousConv(
                fan_in, fan_out, dim, k=k, scale=scale, hidden=kernel_width,
                separable=separable, bias=False, prior=prior,
            )  # fmt: skip
            return Step(conv, norm)

        channels, below = math.ceil(width / 2), 3 * points[0]
        self.lift = linear(self.geometry.out_channels, channels, prior, precise=True)
        self.down, self.within, self.widen = nn.ModuleList(), nn.ModuleList(), nn.ModuleDict()
        pooled = 0
        for level, (count, repeats) in enumerate(zip(points, blocks, strict=True)):
            wider = width * min(2**level, 4)
            self.down.append(step(channels, wider, below))
            self.within.append(nn.ModuleList(step(wider, wider, count) for _ in range(repeats)))
            channels, below = wider, count
            if level >= len(points) - pooled_levels:
                self.widen[str(level + 1)] = nn.Sequential(
                    activate(norm, wider),
                    linear(wider, 2 * wider, prior),
                    activate(norm, 2 * wider),
                )
                pooled += 2 * wider
        self.shapes = WindowShapes() if robust else None
        if robust:
            self.lift_shapes = linear(WindowShapes.channels, width, prior)
        self.pools = nn.ModuleList([MeanPool()] if pooling == "mean" else [MaxPool(), MeanPool()])
        drop = [nn.Dropout(dropout)] if dropout else []
        self.head = nn.Sequential(
            linear(pooled * len(self.pools), channels, prior),
            activate(norm, channels),
            *drop,
            linear(channels, out_features, prior),
        )

    def forward(self, data: PyGData) -> Tensor:
        pyramid = self.geometry(data)
        h, features = self.lift(pyramid.x), {}
        for level, (down, blocks) in enumerate(zip(self.down, self.within, strict=True), 1):
            pos = pyramid.pos[level]
            h = down(h, pyramid.pos[level - 1], pos, pyramid.down[level])
            if level == 1 and self.shapes:
                shapes = self.shapes(pyramid.x, pyramid.pos[0], pos, pyramid.down[1])
                h = h + self.lift_shapes(shapes / 2)
            for block in blocks.children():
                h = h + block(h, pos, pos, pyramid.within[level])
            if str(level) in self.widen:
                features[level] = self.widen[str(level)](h)
        return self.head(self._pooled(features, pyramid.batch))

    @uncompiled
    def _pooled(self, features: dict[int, Tensor], batch: dict[int, Tensor]) -> Tensor:
        pooled = [pool(h, batch[level]) for level, h in features.items() for pool in self.pools]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, 1)

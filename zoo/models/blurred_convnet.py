"""A shallow convolutional network whose twin is good on natural images."""

from collections.abc import Sequence

from torch import Tensor, nn

from zoo.errors import require_positive
from zoo.layers.gaussian import GaussianLinear, Parameterization, Prior
from zoo.layers.images import GaussianBlur, Mirror, MirrorMean, PatchWhitening, PlanarConv
from zoo.layers.normalised_gaussian import ImageActivation, image_activation
from zoo.models.registry import register


@register("blurred-convnet")
class BlurredConvNet(nn.Module):
    """Whitened patches, a few stages of a convolution, an activation and a blur, and a readout.

    It maps `[batch, *input_shape]` to `[batch, out_features]`. It has no biases, and all of its
    parameters are matrices. Tasks and commands fit its whitening to the training data. Elsewhere,
    call `zoo.layers.fit_layers`.

    Args:
        input_shape: The channels, rows and columns of an image.
        out_features: Length of an output vector.
        width: Channels of the first stage.
        growth: Each further stage has so many times the channels of the one before.
        kernel_sizes: Side of each stage's filters. The first stage sees whole patches already.
        cells: Side of the grid onto which each stage is blurred.
        blur: Standard deviation of each stage's blur in its cells, or one for all.
        gamma: Of each stage's `NormalisedGaussian`, or one for all.
        dilation: Of each stage's filters, or one for all.
        activation: The activation after each convolution.
        patch_size: Side of the whitened patches.
        regularisation: Of the `PatchWhitening`.
        mirror: In eval mode, average the features of an image and of its mirror image.
        normalise: Divide each cell's features by their root mean square, before the readout.
        parameterization: Under "ntk", neither kernel of the twin depends on the widths.

    Example:
        >>> x = torch.rand(5, 3, 32, 32)
        >>> zoo.layers.fit_layers(zoo.models.BlurredConvNet((3, 32, 32), 10), x)(x).shape
        torch.Size([5, 10])
    """

    view = "grid"

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        out_features: int,
        width: int = 64,
        growth: float = 4.0,
        kernel_sizes: Sequence[int] = (1, 3),
        cells: Sequence[int] = (16, 3),
        blur: float | Sequence[float] = 0.7,
        gamma: float | Sequence[float] = 2.5,
        dilation: int | Sequence[int] = 1,
        activation: ImageActivation = "gaussian",
        patch_size: int = 3,
        regularisation: float = 0.15,
        mirror: bool = True,
        normalise: bool = True,
        parameterization: Parameterization = "ntk",
    ) -> None:
        super().__init__()
        require_positive(width=width, stages=len(cells))
        if len(input_shape) != 3:
            raise ValueError(f"input_shape must be (channels, rows, columns), not {input_shape}")
        stages = _by_stage(
            cells=cells, kernel_sizes=kernel_sizes, dilation=dilation, gamma=gamma, blur=blur
        )
        prior = Prior(parameterization)
        self.mirror = Mirror() if mirror else nn.Identity()
        self.whitening = PatchWhitening(input_shape[0], patch_size, regularisation)
        self.hidden, channels = nn.Sequential(), self.whitening.out_channels
        for stage, (side, size, gap, sharpness, std) in enumerate(stages):
            convolution = PlanarConv(channels, round(width * growth**stage), size, gap, prior)
            self.hidden.append(convolution)
            self.hidden.append(image_activation(activation, sharpness))
            self.hidden.append(GaussianBlur(side, std))
            channels = convolution.out_channels
        self.mean = MirrorMean() if mirror else nn.Identity()
        self.norm = nn.RMSNorm(channels, 1e-6, False) if normalise else nn.Identity()
        features = channels * cells[-1] ** 2
        self.readout = GaussianLinear(features, out_features, bias=False, prior=prior)

    def forward(self, x: Tensor) -> Tensor:
        cells = self.mean(self.hidden(self.whitening(self.mirror(x))))
        return self.readout(self.norm(cells.movedim(1, -1)).flatten(1))


def _by_stage(cells: Sequence[int], **options: float | Sequence[float]) -> list[tuple]:
    """Each stage's cells and options, of which a single number serves all stages."""
    columns = []
    for name, values in options.items():
        columns.append(values if isinstance(values, Sequence) else [values] * len(cells))
        if len(columns[-1]) != len(cells):
            raise ValueError(f"{name} needs a value for each of {len(cells)} stages, not {values}")
    return list(zip(cells, *columns, strict=True))

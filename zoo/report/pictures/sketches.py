"""What `zoo predict` draws: the first inputs as the model saw them, with their predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from zoo.data.batches import PyGData
from zoo.report.pictures import plans
from zoo.report.pictures.canvas import STYLE, panels
from zoo.report.pictures.fields import Cut, draw_field
from zoo.report.pictures.names import font_style, label_of, labels_of
from zoo.report.pictures.samples import draw_cloud, draw_image
from zoo.runtime.documents import Keywords

_MOST_POINTS = 30_000
_ACROSS = 4

S = TypeVar("S", bound="Sketch")


@dataclass
class Sketch(ABC):
    """One input with its prediction. It holds arrays, and costs nothing until it is drawn."""

    most: ClassVar[int] = 1
    """So many share a picture."""
    file: str

    @classmethod
    @abstractmethod
    def figure(cls: type[S], sketches: Sequence[S]) -> Figure:
        """Draw one picture of them all."""

    def names(self) -> Sequence[str]:
        """The user's words in the picture, for which a font must be found."""
        return [self.file]

    def title(self, length: int = 80) -> str:
        return label_of(self.file, length, "")


def save(sketches: Sequence[Sketch], file: Path) -> None:
    fonts = font_style(name for sketch in sketches for name in sketch.names())
    with matplotlib.rc_context(STYLE | fonts):  # type: ignore[arg-type]
        sketches[0].figure(sketches).savefig(file, pil_kwargs={"compress_level": 3})


@dataclass
class Labelled(Sketch):
    """A cloud, or an image `[channels, rows, columns]`, above what is predicted of it."""

    most = 2 * _ACROSS
    sample: PyGData | Tensor
    prediction: str

    @classmethod
    def figure(cls, sketches: Sequence["Labelled"]) -> Figure:
        figure, axes = panels(-(-len(sketches) // _ACROSS), min(len(sketches), _ACROSS), 2.1, 2.4)
        for ax in axes.flat:
            ax.axis("off")
        for ax, sketch in zip(axes.flat, sketches, strict=False):
            if isinstance(sketch.sample, Tensor):
                draw_image(ax, [sketch.sample], False)
            else:
                draw_cloud(ax, sketch.sample, False)
            ax.set_title(f"{sketch.title(26)}\n{label_of(sketch.prediction, 26, '')}", fontsize=9)
        return figure

    def names(self) -> Sequence[str]:
        return [self.file, self.prediction]


@dataclass
class Scan(Sketch):
    """Points in the model's axes and unit, from above and from the side."""

    pos: np.ndarray
    in_metres: bool

    @property
    def unit(self) -> str:
        return "m" if self.in_metres else "the model's unit"

    def _views(self, **fields: np.ndarray) -> tuple[plans.Plan, Figure, Axes, Axes]:
        plan = plans.Plan({"pos": self.pos, **fields}, self.unit, _MOST_POINTS)
        figure = Figure(figsize=(8.5, 7.5), layout="constrained")
        above, side = figure.subplots(2, height_ratios=(3, 1))
        plan.frame(above)
        above.set_title(f"{self.title()} from above")
        # Equal scales, so that a wrong axis shows as a wall.
        low, high = np.quantile(plan["pos"][:, -1], [0.002, 0.998])
        side.set(title="from the side", xlabel=f"x ({self.unit})", ylabel=f"z ({self.unit})")
        margin = (high - low) / 10 or 1
        side.set(xlim=above.get_xlim(), ylim=(low - margin, high + margin), aspect="equal")
        return plan, figure, above, side


@dataclass
class Labels(Scan):
    classes: np.ndarray
    """Of each point, or -1."""
    class_names: Sequence[str]

    @classmethod
    def figure(cls, sketches: Sequence["Labels"]) -> Figure:
        (scan,) = sketches
        plan, figure, above, side = scan._views(classes=scan.classes)
        counts = np.bincount(scan.classes[scan.classes >= 0], minlength=len(scan.class_names))
        palette, labels = plans.class_colours(counts), labels_of(scan.class_names)
        plan.scatter(above, palette[plan["classes"]])
        plan.scatter(side, palette[plan["classes"]], axes=(0, -1))
        listed = (-counts).argsort()[: min(np.count_nonzero(counts), plans.MOST_CLASSES)]
        key = [
            Patch(color=palette[c], label=f"{labels[c]} {counts[c] / counts.sum():.1%}")
            for c in listed
        ]
        figure.legend(handles=key, loc="outside lower center", ncols=5, fontsize=8)
        return figure

    def names(self) -> Sequence[str]:
        return [self.file, *self.class_names]


def own_motion(pos: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Return how far each point's motion is from the affine one that fits most points."""
    terms = np.column_stack([pos - np.median(pos, axis=0), np.ones(len(pos))])
    gaps = np.zeros(len(pos))
    for _ in range(5):
        rows = gaps <= np.median(gaps)
        fit = np.linalg.lstsq(terms[rows], np.nan_to_num(motion[rows]))[0]
        gaps = np.linalg.norm(np.nan_to_num(motion) - terms @ fit, axis=1)
    return gaps


@dataclass
class Motion(Scan):
    motion: np.ndarray

    @classmethod
    def figure(cls, sketches: Sequence["Motion"]) -> Figure:
        (scan,) = sketches
        plan, figure, above, side = scan._views(motion=scan.motion)
        lengths = own_motion(plan["pos"], plan["motion"])
        # Where only the sensor moves, rounding must not fill the scale.
        longest = max(np.quantile(lengths, 0.999), np.abs(plan["motion"]).mean()) or 1
        colours = LinearSegmentedColormap.from_list("", ["#aab0ba", "#f08a24", "#c4161c"])
        scale: Keywords = {"cmap": colours, "vmin": 0, "vmax": longest}
        dots = plan.scatter(above, lengths, **scale)
        plan.scatter(side, lengths, axes=(0, -1), **scale)
        stands_out = lengths > longest / 3  # and so gets arrows of its own
        rows, stretch = plan.arrow_rows(plan["motion"], stands_out)
        plan.arrows(above, plan["motion"], rows, stretch, "#111111")
        above.set_title(f"{above.get_title()}; arrows are {stretch:g} times as long as the motion")
        label = f"motion beside the scene's ({scan.unit})"
        figure.colorbar(dots, ax=side, location="bottom", shrink=0.5, aspect=40, label=label)
        return figure


@dataclass
class Function(Sketch):
    """One channel of an input function, beside one of the predicted function."""

    source: Cut
    values: np.ndarray
    target: Cut
    prediction: np.ndarray
    notes: tuple[str, str]
    """Which part of each this is."""

    @classmethod
    def figure(cls, sketches: Sequence["Function"]) -> Figure:
        (pair,) = sketches
        figure, ((left, right),) = panels(1, 2, 4.2, 3.4)
        draw_field(left, pair.source, pair.values, f"input{pair.notes[0]}")
        draw_field(right, pair.target, pair.prediction, f"prediction{pair.notes[1]}")
        figure.suptitle(pair.title())
        return figure

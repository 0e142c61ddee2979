"""The report's pictures. A painter takes a recipe's outcomes, and yields captioned figures."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib

from zoo.report import previews
from zoo.report.pictures import (
    classes,
    curves,
    dynamics,
    functions,
    hidden,
    kernels,
    numbers,
    resampling,
    scans,
    studies,
    subsets,
    uncertainty,
    weight_function,
)
from zoo.report.pictures.canvas import STYLE, Figures
from zoo.report.pictures.files import pdf_of, picture_of
from zoo.report.pictures.names import font_style
from zoo.report.results import Outcome, Picture, Section
from zoo.runtime import atomic

Painter = Callable[[list[Outcome]], Figures]


class Drawings(NamedTuple):
    """How a task's predictions are shown: in wandb during training, and then in the report."""

    preview: previews.Preview
    painters: list[Painter]


DRAWINGS = {
    "classification": Drawings(
        previews.classes, [classes.examples, classes.confusion, kernels.learned_kernels]
    ),
    "segmentation": Drawings(
        previews.labels,
        [scans.labels_from_above, scans.iou_by_class, scans.confusion, kernels.learned_kernels],
    ),
    "flow": Drawings(previews.motion, [scans.arrows_from_above, kernels.learned_kernels]),
    "regression": Drawings(previews.numbers, [numbers.against_truth]),
    "operator": Drawings(
        previews.fields,
        [
            functions.examples,
            functions.against_time,
            dynamics.error_spectrum,
            dynamics.energy_drift,
            weight_function.learned_weights,
        ],
    ),
}
"""By the task in the data's description."""


def draw(outcomes: list[Outcome], section: Section, stem: Path) -> list[Picture]:
    """Each picture is also saved as `<stem>-<name>.pdf`."""
    description = outcomes[0].data.description
    own = DRAWINGS[description.task].painters
    painters = (
        curves.learning_curves,
        *own,
        functions.against_resolution,
        numbers.columns_that_mattered,
        hidden.weights_and_densities,
        resampling.score_against_width,
    )
    paintings = [("results", painter.__name__, painter(outcomes)) for painter in painters]
    paintings += [
        (
            "results",
            "subsets",
            subsets.against_samples(section.subsets, outcomes[0].task.metric_spec),
        ),
        ("uncertainty", "uncertainty", uncertainty.calibration(section.uncertainty)),
        ("steps", "steps", studies.steps(section.steps)),
        ("steps", "drift", studies.drift(section.drift)),
        ("widths", "widths", studies.widths(section.widths)),
    ]
    pictures, columns = [], [name for outcome in outcomes for name in outcome.relevance]
    fonts = font_style([*description.class_names, description.target_name, *columns])
    with matplotlib.rc_context(STYLE | fonts):  # type: ignore[arg-type]
        for topic, name, figures in paintings:
            for number, (caption, figure) in enumerate(figures, 1):
                file = f"{stem.name}-{name.replace('_', '-')}" + f"-{number}" * (number > 1)
                atomic.replace(stem.with_name(f"{file}.pdf"), pdf_of(figure, caption))
                pictures.append(picture_of(figure, caption, topic))
    return pictures

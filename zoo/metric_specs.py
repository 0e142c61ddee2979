"""How each score is named, judged and written. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

OUTLIERS, OUTLIER_METRES = "outliers_10cm", 0.1
"""A point is an outlier if its end-point error is larger, or NaN."""
LEAST_NORM = 0.1
"""In standard deviations. A target that is nearer to the mean would have a boundless error."""

_HIGHER = "accuracy", "miou", "iou", "auc", "auroc", "f1", "precision", "recall", "r2"
_LOWER = "loss", "error", "rmse", "mse", "mae", "l2", "epe", "outliers"


@dataclass(frozen=True)
class MetricSpec:
    """What tables, plots, cards and callbacks need to know of a score.

    Attributes:
        name: Its key in logs and results, as in `val_<name>`.
        label: Its name in a caption or on an axis.
        higher_is_better: Whether it rises as a model improves, or None if that is unknown.
        is_share: Whether it lies between 0 and 1, and is shown in percent.
        in_metres: Whether it is a length in metres, which a card shows in centimetres.
        short_label: Its name in a narrow column, if that is not `label`.
        definition: The caption of the further scores that come with it.
        small_targets: What is said of targets that are too small to divide an error by.
        details: The labels of further scores that tables and cards show, by their keys in a row.
        over_points: Whether it pools the points of all samples, and so is no share of the samples.
    """

    name: str
    label: str
    higher_is_better: bool | None = None
    is_share: bool = False
    in_metres: bool = False
    short_label: str = ""
    definition: str = ""
    small_targets: str = "zero everywhere, and are measured against a typical one"
    details: Mapping[str, str] = field(default_factory=dict, hash=False)
    over_points: bool = False

    @property
    def counts_samples(self) -> bool:
        """Whether it moves in steps of one sample, as an accuracy does."""
        return self.is_share and not self.over_points

    def format(self, value: float, error: float | None = None) -> str:
        """Write a score to about three digits, with its standard error if it has one."""
        if self.is_share:
            return f"{value:.1%}" + (f" ± {100 * error:.1f}" if error else "")
        if self.in_metres:
            return f"{100 * value:.1f} cm"
        return f"{value:#.3g}" + (f" ± {error:#.2g}" if error else "")

    def format_detail(self, key: str, value: float) -> str:
        """Write a further score, which is in this one's units unless its name tells a share."""
        return f"{value:.1%}" if "accuracy" in key or OUTLIERS in key else self.format(value)


METRICS: dict[str, MetricSpec] = {}
"""The registered specs, by name. Results hold only that name."""


def register_metric(spec: MetricSpec) -> str:
    """Make a spec known to reports and callbacks, and return its name, for a task's `metric`."""
    METRICS[spec.name] = spec
    return spec.name


def metric_spec(name: str) -> MetricSpec:
    """Return the registered spec, or else what a customary name such as `val_f1` tells."""
    if name in METRICS:
        return METRICS[name]
    words = name.lower().replace(OUTLIERS, "outliers").split("_")
    last = "iou" if words[0] == "iou" else words[-1]  # of each class, as in iou_car
    is_customary = last in _HIGHER + _LOWER and not {"neg", "negative"}.intersection(words)
    return MetricSpec(name, name.replace("_", " "), last in _HIGHER if is_customary else None)


# The shipped models' metrics are here and not beside their tasks, so that `zoo list` is quick.
ACCURACY = register_metric(MetricSpec("accuracy", "accuracy", True, is_share=True))
MIOU = register_metric(MetricSpec("miou", "mIoU", True, is_share=True, over_points=True))
RMSE = register_metric(MetricSpec("rmse", "RMSE", False))
RELATIVE_L2 = register_metric(
    MetricSpec("relative_l2", "relative L2 error", False, short_label="relative L2")
)
NRMSE = register_metric(MetricSpec("nrmse", "PDEBench's nRMSE", False, short_label="nRMSE"))
STANDARDISED_L2 = register_metric(
    MetricSpec(
        "standardised_l2",
        "standardised L2 error",
        False,
        short_label="standardised L2",
        small_targets="almost the training mean, "
        f"and count as {LEAST_NORM} standard deviations off it",
    )
)
EPE = register_metric(
    MetricSpec(
        "epe",
        "end-point error (m)",
        False,
        in_metres=True,
        short_label="end-point error",
        definition="Scores are over the points whose motion is known. A point is accurate within 5 "
        "cm or 5% of its motion (strict), or 10 cm or 10% (relaxed). A fast one moves by half a "
        "metre or more beside the scene. The constant is fitted on training pairs.",
        details={
            "test_static_epe": "error, static",
            "test_moving_epe": "error, moving",
            "test_fast_epe": "error, fast",
            "test_strict_accuracy": "strict accuracy",
            "test_relaxed_accuracy": "relaxed accuracy",
            f"test_{OUTLIERS}": "off by over 10 cm",
            f"test_moving_{OUTLIERS}": "off by over 10 cm, moving",
            "test_held_out": "held out: error",
            "test_held_out_fast_epe": "held out: error, fast",
            "test_other_lidar": "other lidar: error",
            "test_other_lidar_moving_epe": "other lidar: error, moving",
            "test_still": "still scene: error",
        },
    )
)

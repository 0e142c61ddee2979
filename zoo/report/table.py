"""The rows as text, for the terminal and the page."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from zoo.metric_specs import ACCURACY, METRICS, metric_spec
from zoo.report.answer import answer, groups, interval, lead
from zoo.report.figures import beside, measured, number
from zoo.report.results import BASELINE, HALF_RANK, Columns, Results, Section, method_of

_BY_CLASS = "test_mean_class_accuracy"
_DETAILS = {
    _BY_CLASS: "mean class accuracy",
    "test_present_miou": "mIoU over the classes present",
    "test_accuracy": "points labelled correctly",
    "test_nrmse": "PDEBench's nRMSE",
}


_SAID_ELSEWHERE = "recipe", "label", "approximate"
_BEHIND = (
    " The gap to the best row on the same samples is a paired 95% interval, which is not corrected "
    "for the number of rows."
)


class Sheet(NamedTuple):
    """A table as text. Its first line is the header."""

    name: str
    caption: str
    lines: list[list[str]]
    shaded: Sequence[bool] = ()
    bold: Collection[tuple[int, int]] = ()
    """The line and the column of each cell that stands out."""
    texts: int = 1
    """How many columns hold words and not numbers, from the left."""


def sheets(section: Section) -> Iterator[Sheet]:
    differ = not all(row.get("matched") for row in section.rows)
    shaded = [differ and bool(row.get("matched")) for row in section.rows]
    yield Sheet(
        "results",
        f"Scores are the {caption(section)}.{_BEHIND * bool(section.differences)}",
        cells(section),
        shaded,
    )
    if further := details(section):
        yield Sheet("details", definitions(section), further)
    if approximate := [row for row in section.rows if "centred_error" in row]:
        yield _approximation(approximate)
    if section.uncertainty:
        yield _uncertainty(section.uncertainty)
    if section.steps:
        yield _steps(section.steps)
    if section.widths:
        yield _widths(section.widths)


def columns_of(rows: Sequence[Columns]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def distance_name(row: Columns) -> str:
    """What a width's `prediction_distance` measures."""
    twin, spec = "NTK" if "ntk" in row else "NNGP", metric_spec(row["metric"])
    if spec.is_share:
        return f"share of classes unlike the {twin}'s"
    return f"{spec.label if spec.name in METRICS else 'distance'} from the {twin}"


def cells(section: Section) -> list[list[str]]:
    """A header, then a line for each row."""
    others = dict.fromkeys(  # a twin's capped data may name its finer test set otherwise
        key
        for row in section.rows
        for key in row
        if key != "test" and (key.removeprefix("test_").isdigit() or f"{key}_zero_targets" in row)
    )
    seeds = [("test_spread", "spread")] * any("test_spread" in row for row in section.rows)
    gaps = {
        row["label"]: interval(found) if (found := lead(section, best, row)) else ""
        for best, *others in groups(section)
        for row in others
    }
    behind = ["behind the best by"] * any(gaps.values())
    header = ["test", *behind, *(name for _, name in seeds), "train", *others]
    lines = [["predictor", *header, "train samples", "test samples", "seconds"]]
    models = {row["model"] for row in section.rows if row["predictor"] != BASELINE}
    for row in section.rows:
        several = len(models) > 1 and row["predictor"] != BASELINE
        lines.append(
            [
                f"{row['label']} ({row['model']})" if several else row["label"],
                _score(row, "test"),
                *(gaps.get(row["label"], "best") for _ in behind),
                *(_margin(row, key) for key, _ in seeds),
                *(_score(row, split) for split in ("train", *others)),
                f"{row['train_samples']:,}",
                f"{row['test_samples']:,}",
                f"{row['seconds']:.1f}",
            ]
        )
    return lines


def details(section: Section) -> list[list[str]]:
    """Further test scores, laid out to be narrow. Empty where the metric has none."""
    rows, first = section.rows, section.rows[0]
    known = {**_DETAILS, **metric_spec(first["metric"]).details}
    names = {key: name for key, name in known.items() if key in first}
    if all(
        math.isclose(row[_BY_CLASS if _BY_CLASS in row else "test"], row["test"]) for row in rows
    ):
        names.pop(_BY_CLASS, None)  # the classes are of one size
    names |= {key: f"IoU, {key[9:]}" for key in first if key.startswith("test_iou_")}
    lines = [[name, *(_detail(row, key) for row in rows)] for key, name in names.items()]
    if len(lines) >= len(rows):
        return [["test score", *(row["label"] for row in rows)], *lines]
    columns = [["predictor", *(row["label"] for row in rows)], *lines]
    return lines and [list(line) for line in zip(*columns, strict=True)]


def definitions(section: Section) -> str:
    first = section.rows[0]
    if definition := metric_spec(first["metric"]).definition:
        return definition
    if "test_nrmse" in first:
        return "nRMSE is each frame's and channel's RMSE over its target's RMS, averaged."
    if _BY_CLASS in first:
        return "Mean class accuracy is the mean of the accuracy within each class that is tested."
    count = f"The test set of the first row has {first['test_present_classes']:.0f} of them."
    if all(row["test"] == row.get("test_present_miou", row["test"]) for row in section.rows):
        return f"mIoU is the mean over the classes that test points have. {count}"
    return f"mIoU is the mean over all classes, and one that no test point has counts as 0. {count}"


def caption(section: Section) -> str:
    first = section.rows[0]
    errors = f", with its standard error over {error_sources(first)}" * ("test_stderr" in first)
    too_small = metric_spec(first["metric"]).small_targets
    zeros = "".join(
        f"; {count} targets in {name} are {too_small}"
        for name, count in _zero_targets(section).items()
        if count
    )
    seeds = f". A network's is the mean of {_seeds(first)}" if "seeds" in first else ""
    if "splits" in first:
        seeds = f". Each is the mean of {_mean_of(first['splits'], 'splits')}"
        seeds += (
            f". On each, a network's is the mean of {len(first['seeds'])} seeds"
            if "seeds" in first
            else ""
        )
    return metric_spec(first["metric"]).label + errors + zeros + seeds


def error_sources(row: Columns) -> str:
    if "splits" in row:
        return "the splits"
    return "the test samples" + " and the seeds" * (len(row.get("seeds", ())) > 1)


def print_table(results: Results) -> None:
    console = Console(highlight=False)
    for section in results.sections:
        if section.rows:
            console.print(Text.assemble("\n", (section.recipe, "bold"), f": {caption(section)}"))
            for sheet in sheets(section):
                console.print(*_tables(sheet.lines, console.width))
                if sheet.name != "results":
                    console.print(Text(sheet.caption, "dim"))
            for note in section.notes:
                console.print(Text(note, "dim"))
            said = answer(section, results.failures)
            console.print(Text(said.verdict, "bold"))
            for finding in said.findings:  # a line each, so that no line break parts a figure
                console.print(Text(finding), soft_wrap=True)


def print_sheet(console: Console, sheet: Sheet) -> None:
    """Show a table whose cells may hold anything, with its caption."""
    console.print(*_tables([list(map(printable, line)) for line in sheet.lines], console.width))
    console.print(Text(printable(sheet.caption), "dim"))


def printable(text: str) -> str:
    """Return a text on one line, with its control characters and stray bytes as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _approximation(rows: Sequence[Columns]) -> Sheet:
    scores = {"val": "validation", HALF_RANK: "at half the rank"} if HALF_RANK in rows[0] else {}
    lines = [["predictor", "rank", "kernel error", *scores.values()]]
    has_bias = all("width_bias" in row for row in rows)
    lines[0] += ["width's bias"] * has_bias
    for row in rows:
        rank, error = f"{row.get('n_components') or row['landmarks']:,}", row["centred_error"]
        shown = "not measured" if error is None or math.isnan(error) else f"{error:.1%}"
        lines.append([row["label"], rank, shown, *(_score(row, key) for key in scores)])
        if has_bias:
            lines[-1].append(f"{row['width_bias']:.1%} ± {100 * row['width_bias_stderr']:.1f}")
    text = "The kernel error is relative to exact entries on held-out samples, with both centred."
    if rows[0].get("method") == "monte_carlo":
        text = "The kernel error is the standard error of the centred kernel, over its size."
        text += " The bias is its distance from infinite width, likewise." * has_bias
    if scores:
        text += " Where half the rank scores worse, a higher twin.n_components may score better."
    return Sheet("approximation", text, lines)


def particulars(row: Columns) -> dict[str, str]:
    """Return all that is stored of a row, for a reader who asks."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(text, value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    return {key: text(value) for key, value in row.items() if key not in _SAID_ELSEWHERE}


def _uncertainty(rows: Sequence[Columns]) -> Sheet:
    first = rows[0]
    keys = {"log_likelihood": ("log-likelihood", "")}
    if "cover" in first:
        keys |= {"cover": ("cover of 95% intervals", ACCURACY), "width": ("their width", "")}
    else:
        keys["calibration_error"] = "calibration error", ACCURACY
    keys["test"] = metric_spec(first["metric"]).label, first["metric"]
    lines = [["predictor", *(name for name, _ in keys.values())]]
    for row in rows:
        scores = (
            measured(row[key], row.get(f"{key}_stderr"), like) for key, (_, like) in keys.items()
        )
        lines.append([row["label"], *scores])
    text = f"On {first['test_samples']:,} test samples"
    text += f" of each of {first['splits']} splits" if "splits" in first else ""
    text += ". The single network is the first seed's. "
    text += "The log-likelihood is that of one target, and higher is better. "
    if "cover" in first:
        text += (
            "The ensemble's variance is that between its networks, with an amplitude and a noise "
            "that are fitted on validation data. The twin's is its own posterior's."
        )
    else:
        text += (
            "The calibration error is the mean gap between stated probability and accuracy. All "
            "probabilities are calibrated on validation data."
        )
    return Sheet("uncertainty", text, lines)


def _steps(rows: Sequence[Columns]) -> Sheet:
    seeds = len(rows[0]["seeds"]) > 1
    lines = [["step", "test", "change", "train", "gap to step 1", *["spread of test"] * seeds]]
    for row in rows:
        label = f"{row['step']}. {row['label']}" + " (not converged)" * (not row["converged"])
        scores = _score(row, "test"), _change(row, "change"), _score(row, "train")
        lines.append([label, *scores, _change(row, "gap"), *[_margin(row, "test_spread")] * seeds])
    text = _opening(rows[0], "of each step, and its change from the one before")
    return Sheet("steps", f"{text} Those of differences are paired.", lines)


def _widths(rows: Sequence[Columns]) -> Sheet:
    first, shown = rows[0], columns_of(rows)
    kinds = [kind for kind in ("ntk", "nngp") if kind in shown]
    distances = [
        key for key in ("prediction_distance", "kernel_distance", "kernel_drift") if key in shown
    ]
    seeds = "seeds" in first
    header = ["test", *["spread"] * seeds, "train", *map(str.upper, kinds)]
    lines = [["width", *header, *(key.replace("_", " ") for key in distances), "parameters"]]
    for row in rows:
        scores = [_score(row, "test"), *[_margin(row, "test_spread")] * seeds]
        scores += [_score(row, key) for key in ("train", *kinds)]
        for key in distances:
            value, metric = row.get(key), row["metric"] * (key == "prediction_distance")
            scores.append("" if value is None else number(value, metric))
        lines.append([f"{row['width']:,}", *scores, f"{row['parameters']:,}"])
    text = _opening(first, "at each width")
    if methods := sorted(set(map(method_of, rows)) - {"exact"}):
        text += f" The twin is approximate ({', '.join(methods)})."
    if "prediction_distance" in distances:
        text += f" The prediction distance is the {distance_name(first)}, on the test set."
    if "kernel_distance" in distances:
        text += " The kernel distance is the relative error of the NTK at initialisation."
    if "kernel_drift" in distances:
        text += " The kernel drift is the relative change of the NTK in training."
    return Sheet("widths", text, lines)


def _opening(row: Columns, what: str) -> str:
    """It names the model and the samples, which may be the matched network's alone."""
    text = f"The {metric_spec(row['metric']).label} {what}, for {row['model']} on "
    text += f"{row['train_samples']:,} training samples"
    text += f", as the mean of {_seeds(row)}." if len(row.get("seeds", ())) > 1 else "."
    return text + f" Standard errors are over {error_sources(row)}." * ("test_stderr" in row)


def _seeds(row: Columns) -> str:
    return _mean_of(len(row["seeds"]), "seeds")


def _mean_of(count: int, runs: str) -> str:
    return f"{count} {runs}; the spread is their standard deviation"


def _zero_targets(section: Section) -> dict[str, int]:
    """Each test set of functions, with its number of targets that are too small to divide by."""
    suffix, first = "_zero_targets", section.rows[0]
    return {key.removesuffix(suffix): int(first[key]) for key in first if key.endswith(suffix)}


def _tables(lines: list[list[str]], width: int) -> Iterator[Table]:
    """As many as it takes to keep each number whole. Each repeats the first column."""
    header = [
        name.replace(" samples", "\nsamples").replace(" the best", "\nthe best")
        for name in lines[0]
    ]
    labels, *columns = zip(header, *lines[1:], strict=True)
    shown = [labels]
    for column in columns:
        widths = (max(map(len, "\n".join(part).splitlines())) for part in (*shown, column))
        if len(shown) > 1 and sum(widths) + 3 * len(shown) + 2 > width:
            yield _table(*zip(*shown, strict=True))
            shown = [labels]
        shown.append(column)
    yield _table(*zip(*shown, strict=True))


def _table(header: Sequence[str], *lines: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for line in lines:
        table.add_row(*map(Text, line))
    return table


def _detail(row: Columns, key: str) -> str:
    if key not in row:
        return ""
    if key == "test_nrmse":
        return f"{row[key]:.2e}"
    spec = metric_spec(row["metric"])
    return spec.format_detail(key, row[key]) if key in spec.details else f"{row[key]:.1%}"


def _score(row: Columns, split: str) -> str:
    return measured(row[split], row.get(f"{split}_stderr"), row["metric"]) if split in row else ""


def _change(row: Columns, key: str) -> str:
    if key not in row:
        return ""
    error = row[f"{key}_stderr"]
    value, margin = (beside(part, error, row["metric"]) for part in (row[key], error))
    return f"{'+' * (float(value) > 0)}{value}" + f" ± {margin}" * bool(error)


def _margin(row: Columns, key: str) -> str:
    return "" if (value := row.get(key)) is None else beside(value, value, row["metric"])

"""A study's tables as text."""

from collections.abc import Iterator, Sequence

from zoo.report.answer import interval
from zoo.report.figures import measured
from zoo.report.laws import curves_of, error_label, law_lines, law_rows
from zoo.report.results import BASELINE, SPLITS, Columns
from zoo.report.studies.entries import REPEAT, Entry, Group, grouped, in_order, short_names, text_of
from zoo.report.studies.findings import learning_curves, setting_of
from zoo.report.studies.stored import Problem
from zoo.report.table import Sheet

_MARK = "* "
_MARKED = " A * marks the setting that validation chose."
_MOST_COLUMNS = 8


def sheets_of(group: Group) -> Iterator[Sheet]:
    """Yield a group's grids of two settings, its power laws, and all its entries."""
    yield from _grids(group)
    for recipe, rows in grouped(laws_of(group), lambda row: row["recipe"]).items():
        caption = f"The {error_label(group.data.metric)} as scale × samples^-exponent"  # noqa: RUF001
        caption += f"{recipe and ', for '}{recipe}, by least squares on logarithmic axes."
        yield Sheet(f"power laws {recipe}", caption, law_lines(rows))
    yield _entries(group)


def laws_of(group: Group) -> list[Columns]:
    """Return a row for each learning curve's power law."""
    return [
        {"data": group.data.name, "recipe": recipe, **row}
        for recipe, points in learning_curves(group).items()
        for row in law_rows(curves_of(points.rows), group.data.metric)
    ]


def overview(groups: Sequence[Group]) -> Sheet:
    """Return a line for each data set and size, with each predictor at its chosen setting."""
    contests = [(group, contest) for group in groups for contest in group.contests]
    names = list(dict.fromkeys(entry.name for _, own in contests for entry in own))
    is_tuned = any(len(entry.rivals) > 1 for _, own in contests for entry in own)
    lines = [["data", "score", "train samples", *names, *["chosen setting"] * is_tuned]]
    for group, contest in contests:
        chosen, first = {entry.name: entry for entry in contest if entry.chosen}, contest[0]
        cells = [_summary(chosen[name], first.split) if name in chosen else "" for name in names]
        tuned = [entry for entry in chosen.values() if len(entry.rivals) > 1]
        settings = [f"{entry.name}: {setting_of(entry, group)}" for entry in tuned]
        score = f"{SPLITS[first.split]} {group.data.metric.label}"
        lines.append([group.data.name, score, _count(first.samples), *cells])
        lines[-1] += ["; ".join(settings)] * is_tuned
    caption = "Each predictor, at the setting that validation chose. Lines are not ranked."
    if len(groups) == 1 and len({line[1] for line in lines[1:]}) == 1:
        return Sheet("chosen", f"The {lines[1][1]}. {caption}", [line[2:] for line in lines])
    return Sheet("chosen", caption, lines)


def problem_sheet(problems: Sequence[Problem]) -> Sheet:
    """Return a line for each run that is not whole."""
    caption = "Runs that are not whole. The tables hold only the scores that they have finished."
    return Sheet("problems", caption, [list(Problem._fields), *map(list, problems)], texts=3)


def _entries(group: Group) -> Sheet:
    entries, metric = group.entries, group.data.metric
    splits = [s for s in ("val", "test") if any(s in entry.row for entry in entries)] or ["train"]
    columns = {
        "predictor": [entry.row["label"] for entry in entries],
        "train samples": [_count(e.samples) * (len(group.contests) > 1) for e in entries],
    }
    for key, name in short_names(group.keys).items():
        cells = [text_of(e.settings[key]) if key in e.settings else "" for e in entries]
        columns[key if name in (*columns, "seeds", *SPLITS.values()) else name] = cells
    for split in splits:
        columns[SPLITS[split]] = [_score(entry, split, split == "val") for entry in entries]
    behind = [interval(entry.behind) if entry.behind else "" for entry in entries]
    columns["behind the chosen by"] = behind
    seeds = {entry.seeds for entry in entries if entry.seeds > 1 or entry.family == "network"}
    if len(seeds) > 1:
        columns["seeds"] = [str(entry.seeds) for entry in entries]
    lines = [*zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)]
    chosen = [at for at, entry in enumerate(entries, 1) if _is_marked(entry)]

    caption = f"The {metric.label} on {group.data.name}, with standard errors where they are known."
    if max(seeds, default=1) > 1:
        caption += f" Scores are means over {'the' if len(seeds) > 1 else max(seeds)} seeds."
    caption += _MARKED * bool(chosen)
    if any(behind):
        caption += " The gap to it is a 95% interval"
        caption += ", of the test scores where both have one." if "test" in splits else "."
    if any(key not in entry.settings for key in group.keys for entry in entries):
        caption += " An empty cell is a setting that does not touch the predictor."
    bold = {(at, column) for at in chosen for column in range(len(lines[0]))}
    return Sheet("results", caption, list(map(list, lines)), bold=bold)


def _grids(group: Group) -> Iterator[Sheet]:
    """The scores of each predictor that has just two settings, on the most samples."""
    names = short_names([key for key in group.keys if key != REPEAT])
    for name, own in grouped(group.contests[-1], lambda entry: entry.name).items():
        values = {key: sorted({e.settings.get(key) for e in own}, key=in_order) for key in names}
        keys = sorted((key for key in names if len(values[key]) > 1), key=lambda k: -len(values[k]))
        if len(keys) != 2 or own[0].family == BASELINE or len({e.split for e in own}) > 1:
            continue
        (down, across), split = keys, own[0].split
        cells = {(entry.settings[down], entry.settings[across]): entry for entry in own}
        is_full = 2 * len(cells) > len(values[down]) * len(values[across])
        if len(cells) < len(own) or len(values[across]) > _MOST_COLUMNS or not is_full:
            continue
        lines = [[names[down], *(f"{names[across]}={text_of(v)}" for v in values[across])]]
        bold = set()
        for at, first in enumerate(values[down], 1):
            found = [cells.get((first, second)) for second in values[across]]
            lines.append([text_of(first), *(_score(e, split, True) if e else "" for e in found)])
            bold |= {(at, column) for column, e in enumerate(found, 1) if e and e.chosen}
        caption = f"The {name}'s {SPLITS[split]} {group.data.metric.label} on {group.data.name}."
        yield Sheet(f"grid {name}", caption + _MARKED * bool(bold), lines, bold=bold)


def _is_marked(entry: Entry) -> bool:
    return entry.chosen and len(entry.rivals) > 1


def _score(entry: Entry, split: str, with_mark: bool = False) -> str:
    if split not in entry.row:
        return ""
    score = measured(entry.row[split], entry.row.get(f"{split}_stderr"), entry.data.metric.name)
    return _MARK * (with_mark and _is_marked(entry)) + score


def _summary(entry: Entry, split: str) -> str:
    score = _score(entry, split)
    return score and score + entry.row["label"].removeprefix(entry.name)


def _count(samples: int | None) -> str:
    return f"{samples:,}" if samples else ""

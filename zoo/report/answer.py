"""The sentences that a report opens with: the data, who won and by how much, and what is amiss."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zoo.metric_specs import metric_spec
from zoo.report.figures import beside, measured
from zoo.report.results import BASELINE, FAMILIES, Columns, Failure, Section, method_of

_AMISS = re.compile(r"\bleft out\b")
_TWINS = "the twin's smaller data"
_NAMED = 3  # columns


class Answer(NamedTuple):
    """A recipe's result in plain words."""

    verdict: str
    data: str
    findings: list[str]
    caveats: list[str]

    def __str__(self) -> str:
        return " ".join(filter(None, [self.verdict, self.data, *self.findings, *self.caveats]))


def answer(section: Section, failures: Sequence[Failure] = ()) -> Answer:
    """Put a section that has rows into words. Those of `failures` that are its own are named."""
    first, *others = groups(section)
    verdict, findings = _findings(section, first)
    for group in others:
        said, found = _findings(section, group)
        verdict = _on(_TWINS, said) if len(first) == 1 else _on("all the data", verdict)
        findings += [_on(_TWINS, found[0]), *found[1:]]
    if section.differences:
        findings.append(_noise(section))
    own = [failure for failure in failures if failure.recipe == section.recipe]
    return Answer(verdict, _data(section), findings, list(_caveats(section, own)))


def groups(section: Section) -> list[list[Columns]]:
    """Return the rows that were tested on the same samples, each group from its best row on."""
    rows = section.rows
    sizes = {(r["train_samples"], r["test_samples"]) for r in rows if r["predictor"] != BASELINE}
    sides = [rows]
    if not section.setting.get("twin_shares_samples", len(sizes) <= 1):
        sides = [
            [row for row in rows if bool(row.get("matched")) is side] for side in (False, True)
        ]
    sign = -(_sign(section) or 0)
    return [sorted(side, key=lambda row: sign * row["test"]) for side in sides if side]


def lead(section: Section, first: Columns, second: Columns) -> Columns | None:
    """Return by how much the first row is better, with the interval, if that was measured."""
    if (sign := _sign(section)) is None:
        return None
    for found in section.differences:
        for way, pair in (sign, (first, second)), (-sign, (second, first)):
            if [found["first"], found["second"]] == [row["label"] for row in pair]:
                low, high = sorted([way * found["low"], way * found["high"]])
                return found | {"difference": way * found["difference"], "low": low, "high": high}
    return None


def interval(found: Columns) -> str:
    """Write a difference's interval. An end keeps a digit that tells its side of zero."""
    ends = found["low"], found["high"]
    errors = (found["stderr"] if abs(end) > found["stderr"] / 5 else abs(end) for end in ends)
    return " to ".join(beside(*pair, found["metric"]) for pair in zip(ends, errors, strict=True))


def gap_sentence(subject: str, rival: str, gap: float, found: Columns | None, metric: str) -> str:
    """Say by how much the subject leads, and whether that is noise, if `found` has its interval."""
    size = beside(abs(gap), found["stderr"] if found else 0, metric)
    size += " points" * metric_spec(metric).is_share
    place = f"{size} ahead of" if gap > 0 else f"{size} behind" if gap else "level with"
    if not found:
        return f"{subject} is {place} {rival}. Whether that is noise has not been measured."
    side = "beyond" if found["beyond_noise"] else "within"
    if gap < 0:
        found = found | {"low": -found["high"], "high": -found["low"]}
    return f"{subject} is {place} {rival}: {side} noise (95% interval {interval(found)})."


def _sign(section: Section) -> int | None:
    """1 where higher scores are better, and -1 where lower ones are."""
    usual = metric_spec(section.rows[0]["metric"]).higher_is_better
    rises = section.setting.get("higher_is_better", usual)
    return None if rises is None else 1 if rises else -1


def _findings(section: Section, ranked: Sequence[Columns]) -> tuple[str, list[str]]:
    """The verdict, and the best row against the best of each other kind of predictor.

    The best row is picked by its test score. So it wins only if it leads every other row beyond
    noise, which by chance is no likelier among many rows than among two.
    """
    best, label = ranked[0], metric_spec(ranked[0]["metric"]).label
    score = measured(best["test"], best.get("test_stderr"), best["metric"])
    if len(ranked) == 1:
        return f"Only {predictor_name(best)} has a score.", [
            f"{_opening(best)} has the {label} {score}."
        ]
    if _sign(section) is None:
        return "No winner is named.", [f"The task does not say whether a higher {label} is better."]
    leaders: dict[str, Columns] = {}
    for row in ranked:
        leaders.setdefault(FAMILIES[row["predictor"]], row)
    rivals = list(leaders.values())[1:] or [ranked[1]]
    findings = [f"{_opening(best)} has the best {label}: {score}."]
    findings += [_gap(section, "It", best, rival) for rival in rivals]
    if best["predictor"] == BASELINE and len(rivals) == 2:
        findings.append(_gap(section, _opening(rivals[0]), *rivals))

    leads, level = [lead(section, best, row) for row in ranked[1:]], dict[str, Columns]()
    for row, found in zip(ranked[1:], leads, strict=True):
        if row["test"] == best["test"] or (found and not found["beyond_noise"]):
            level.setdefault(FAMILIES[row["predictor"]], row)
    family, verb = FAMILIES[best["predictor"]], "wins" if all(leads) else "scores best"
    if not level:
        return f"{_opening(best)} {verb}.", findings
    opening, close = "No clear winner", [row for kind, row in level.items() if kind != family]
    if not close and len(leaders) > 1:
        opening = f"{'A' if family == BASELINE else 'The'} {family} {verb}"
    names = " and ".join(map(predictor_name, close or level.values()))
    return f"{opening}: {predictor_name(best)} is within noise of {names}.", findings


def _gap(section: Section, subject: str, row: Columns, rival: Columns) -> str:
    gap, found = (_sign(section) or 0) * (row["test"] - rival["test"]), lead(section, row, rival)
    return gap_sentence(subject, predictor_name(rival), gap, found, row["metric"])


def _noise(section: Section) -> str:
    first = section.rows[0]
    if "splits" in first:
        if section.setting.get("test_origin") == "generated":
            return f"Noise is that between {first['splits']} independent draws of the data."
        return f"Noise is that between {first['splits']} splits, corrected for their overlap."
    text = "Noise is that of the test samples"
    text += f" and of {len(first['seeds'])} seeds" if "seeds" in first else ""
    if section.setting.get("test_origin") != "fixed":
        return f"{text}, on one split: --splits 10 tries others."
    has_network = first["predictor"] == "network" and "seeds" not in first
    return f"{text}, for one seed: --seeds 3 tries others." if has_network else f"{text}."


def _data(section: Section) -> str:
    if not (setting := section.setting):
        return "{train_samples:,} samples train, and {test_samples:,} test.".format(
            **section.rows[0]
        )
    train, val, test = (setting[f"{split}_samples"] for split in ("train", "val", "test"))
    text = setting["source"] + (f" ({_size(setting['bytes'])})" if "bytes" in setting else "")
    text += ", within the caps" * (setting.get("is_capped", False) and "samples" not in setting)
    text += f": {setting.get('samples', train + val + test):,} samples"
    text += f" in {setting['classes']:,} classes" if setting["classes"] else ""
    text += f", of which {train:,} train, {val:,} validate and {test:,} test"
    if "time" in setting:
        text += f", in the order of “{setting['time']}”"
    if "group" in setting:
        text += f", split by “{setting['group']}”"
    return text + (f", in {setting['folds']} folds." if setting["folds"] else ".")


def _caveats(section: Section, failures: Sequence[Failure]) -> Iterator[str]:
    setting, rows = section.setting, section.rows
    if not setting.get("finished", True):
        yield "The comparison has not finished."
    if failed := [failure.label for failure in failures if failure.label]:
        yield f"Failed, and so left out: {'; '.join(failed)}."
    if setting.get("lacks_twin"):
        yield "The network has no twin; the notes say why."
    if twin := next((row for row in rows if row.get("approximate")), None):
        rank = twin.get("n_components") or twin.get("landmarks") or twin.get("rank")
        yield f"The twin is approximate ({method_of(twin)}{f', at rank {rank:,}' if rank else ''})."
    if len({row["model"] for row in rows if row["predictor"] != BASELINE}) > 1:
        yield "The twin is that of another architecture, the matched network's."
    for row in rows:
        is_own = row["predictor"] == BASELINE and not row["label"].startswith("matched ")
        is_alone = not setting.get("twin_shares_samples", True) and row.get("matched")
        if is_own and not is_alone and row["train_samples"] < setting.get("train_samples", 0):
            yield f"{_opening(row)} has learnt from {row['train_samples']:,} of the samples."
        if is_own and not is_alone and "columns" in row:
            yield f"{_opening(row)} has learnt from {row['columns']:,} of the columns."
    if names := [f"“{name}”" for name in setting.get("imputed", ())]:
        listed = ", ".join(names) if len(names) <= _NAMED else f"{len(names):,} columns"
        yield f"Empty cells in {listed} are imputed from the training rows, and marked."
    for note in section.notes:
        first = re.split(r"(?<=\.) (?=[A-Z])", note.removeprefix("Warning: "))[0]
        if _AMISS.search(first):
            yield re.sub(r"^\S*/", "", first).rstrip(".") + "."


def _on(data: str, sentence: str) -> str:
    return f"On {data}, {sentence[0].lower()}{sentence[1:]}"


def predictor_name(row: Columns) -> str:
    """Return what a sentence calls a row."""
    label = row["label"].partition(" (")[0]
    return f"the {label} baseline" if row["predictor"] == BASELINE else f"the {label}"


def _opening(row: Columns) -> str:
    return "T" + predictor_name(row)[1:]


def _size(size: int) -> str:
    unit, name = next(
        (u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if size >= u or u == 1
    )
    return f"{size / unit:.{0 if size >= 10 * unit or unit == 1 else 1}f} {name}"

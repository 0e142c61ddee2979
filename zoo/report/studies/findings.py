"""The sentences that a study's report opens with: what validation chose, and whether it matters."""

from collections.abc import Iterator

from zoo.report.answer import Answer, gap_sentence, predictor_name
from zoo.report.figures import measured
from zoo.report.laws import curves_of, differ_unpaired, error_label, overtaking, power_law
from zoo.report.results import BASELINE, SPLITS, Columns
from zoo.report.studies.entries import (
    REPEAT,
    Contest,
    Entry,
    Group,
    by_validation,
    choice,
    grouped,
    rounded,
    short_names,
    text_of,
)


class Points:
    """The entries of some learning curves, with their `rows` as `laws` takes them."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.rows = [entry.row | {"train_samples": entry.samples} for entry in entries]

    def differ(self, first: Columns, second: Columns) -> bool:
        """Return whether two of those rows differ beyond noise, paired where that can be done."""
        own, theirs = (self.entries[self.rows.index(row)] for row in (first, second))
        return (
            found["beyond_noise"] if (found := own.lead(theirs)) else differ_unpaired(first, second)
        )


def answer_of(group: Group) -> Answer:
    """Put a group into words. Whatever is chosen is chosen on validation data."""
    contests = group.contests[::-1]
    tuned = [_tuned(contest) for contest in contests]
    at = next((index for index, own in enumerate(tuned) if own), 0)
    choices = [_choice(rivals, group) for rivals in tuned[at]]
    sentences = [sentence for own in choices[:1] for sentence in own]
    sentences += [own[0] for own in choices[1:]]
    if sentences and len(contests) > 1 and contests[at][0].samples:
        sentences[0] = f"On {contests[at][0].samples:,} samples: {sentences[0]}"
    sentences += _curves(group)
    between = next(filter(None, (list(_between(own, group)) for own in contests)), [])
    sentences += between
    if not sentences:
        best = choice(contests[0]) or contests[0][0]
        sentences = [f"{_opening(best)} has the {_score(best)}."]
    return Answer(sentences[0], _data(group), sentences[1:], list(_caveats(group, contests[at])))


def setting_of(entry: Entry, group: Group) -> str:
    """Return what tells it from the other entries of its predictor, as in "width=64, lr=0.01"."""
    names = short_names(group.keys)
    own = [k for k in group.keys if len({rival.settings.get(k) for rival in entry.rivals}) > 1]
    own = [key for key in own if key in entry.settings]
    return ", ".join(f"{names[key]}={text_of(entry.settings[key])}" for key in own)


def learning_curves(group: Group) -> dict[str, Points]:
    """Return the points that validation chose at each size, by recipe if there are several."""
    entries = [entry for entry in group.entries if entry.samples and entry.split != "train"]
    if any(entry.split == "test" for entry in entries):
        entries = [entry for entry in entries if entry.split == "test"]
    recipes = dict.fromkeys(name for e in entries if e.family != BASELINE for name in e.recipes)
    curves = {}
    for recipe in recipes or [""]:
        own = [e for e in entries if recipe in e.recipes or "recipe" not in e.settings]
        own = [entry for entry in own if entry.name.removeprefix("matched ") != "constant"]
        sizes = grouped(own, lambda entry: (entry.name, entry.samples)).values()
        # Sizes whose validation samples differ are not ranked.
        chosen = [choice([e for e in some if e.rivals is some[0].rivals]) for some in sizes]
        by_name = grouped(filter(None, chosen), lambda entry: entry.name).values()
        points = [entry for some in by_name if len(some) > 1 for entry in some]
        if points:
            curves[recipe if len(recipes) > 1 else ""] = Points(points)
    return curves


def _tuned(contest: Contest) -> list[list[Entry]]:
    """The rivals of each predictor that has several. A baseline's count only if it is alone."""
    found = [own for own in grouped(contest, lambda entry: entry.name).values() if len(own) > 1]
    return [own for own in found if own[0].family != BASELINE] or found


def _choice(rivals: list[Entry], group: Group) -> list[str]:
    """The verdict on one predictor's settings, and what it rests on.

    The choice wins only if it leads every other setting beyond noise, which by chance is no
    likelier among many than among two.
    """
    metric, name = group.data.metric, _name(rivals[0])
    if not (ranked := by_validation(rivals, metric)):
        reason = "it has no validation scores, and the test set must not choose"
        if metric.higher_is_better is None:
            reason = f"the task does not say whether a higher {metric.label} is better"
        return [f"No setting is chosen for {name}: {reason}."]
    if len(ranked) == 1:
        return [f"For {name}, only {setting_of(ranked[0], group)} has a validation score."]
    best, others = ranked[0], [entry for entry in rivals if entry is not ranked[0]]
    leads = [entry.behind for entry in others if entry.behind]
    beyond = [found["difference"] > 0 for found in leads if found["beyond_noise"]]
    counts = {
        "ahead of {} beyond noise": beyond.count(True),
        "within noise of {}": len(leads) - len(beyond),
        "behind {} beyond noise": beyond.count(False),
        "not measured against {}": len(others) - len(leads),
    }
    verdict = ": it wins beyond noise."
    if False in beyond:
        verdict = ", and the test set does not confirm it."
    elif near := len(leads) - len(beyond):
        verdict = f": it is within noise of {_settings(near)}."
    elif len(leads) < len(others):
        verdict = ". Whether it wins beyond noise has not been measured."
    score = f"It has the {_score(best)}"
    if len(others) > 1:
        parts = [words.format(count) for words, count in counts.items() if count]
        score += f". Of the {len(others):,} other settings it is {', and '.join(parts)}"
    found = [f"Validation chose {setting_of(best, group)} for {name}{verdict}", f"{score}."]
    runner_up = f"validation's second choice, {setting_of(ranked[1], group)}"
    found.append(_gap("It", best, ranked[1], runner_up))
    if ties := sum(rounded(entry.row["val"]) == rounded(best.row["val"]) for entry in ranked[1:]):
        found.append(f"On validation it ties with {_settings(ties)}, and comes first in the table.")
    return found


def _between(contest: Contest, group: Group) -> Iterator[str]:
    """The network against the twin and the baseline, each of which validation has chosen."""
    families = grouped((entry for entry in contest if entry.chosen), lambda entry: entry.family)
    leaders = [choice(own) or own[0] for own in families.values()]
    if len(leaders) < 2 or (
        len(group.contests) > 1 and "twin" not in families and _has_twin(group)
    ):
        return
    first, *others = leaders
    subject = _opening(first)
    if len(group.contests) > 1 and first.samples:
        subject = f"On {first.samples:,} samples, {_name(first)}"
    for other in others:
        setting = f" at {setting_of(other, group)}" * (len(other.rivals) > 1)
        yield _gap(subject, first, other, _name(other) + setting)


def _has_twin(group: Group) -> bool:
    return any(entry.family == "twin" for entry in group.entries)


def _curves(group: Group) -> Iterator[str]:
    metric = group.data.metric
    for recipe, points in learning_curves(group).items():
        curves, opening = curves_of(points.rows), recipe and f"{recipe}: "
        if found := overtaking(curves, metric, points.differ):
            yield from filter(None, [opening + found.text, found.remarks])
        laws = [
            f"{law} for {predictor_name(curve[-1])}"
            for curve in curves.values()
            if curve[0]["predictor"] != BASELINE and (law := power_law(curve, metric))
        ]
        if laws:
            text = f"The power law of the {error_label(metric)} has the exponent"
            yield f"{opening}{text} {', '.join(laws)}."


def _gap(subject: str, entry: Entry, rival: Entry, name: str) -> str:
    metric, split = entry.data.metric, entry.shared_split(rival)
    if split == "train" or metric.higher_is_better is None:
        return f"{subject} cannot be ranked against {name}."
    if split == "val":
        name += ", on validation"
    lead = (entry.row[split] - rival.row[split]) * (1 if metric.higher_is_better else -1)
    is_level = rounded(entry.row[split]) == rounded(rival.row[split])
    return gap_sentence(subject, name, 0 if is_level else lead, entry.lead(rival), metric.name)


def _data(group: Group) -> str:
    data, last = group.data, group.contests[-1][0]
    train, val = last.first.samples
    most = "up to " * (len(group.contests) > 1)
    counts = [(f"{most}{train or 0:,} samples train", train), (f"{val or 0:,} validate", val)]
    counts.append((f"{data.tested or 0:,} test", data.tested and last.split == "test"))
    runs = len({run for entry in group.entries for run in entry.runs})
    text = ", ".join(words for words, is_known in counts if is_known)
    return f"{runs:,} run{'s' * (runs > 1)} on {data.name}{text and ': '}{text}."


def _caveats(group: Group, contest: Contest) -> Iterator[str]:
    networks = [entry for entry in contest if entry.family == "network"]
    seeds, splits = sorted({entry.seeds for entry in networks}), group.data.protocol[1]
    split = max((entry.split for entry in contest), key=["test", "val", "train"].index)
    if splits > 1:
        yield f"Noise is that between {splits} splits."
    elif split != "train":
        text = f"Noise is that of the {SPLITS[split]} samples"
        if seeds == [1]:
            text += " alone: --seeds 3 adds that of training"
        elif seeds:
            text += f" and of {seeds[-1]} seeds"
        runs = (e.runs_on(e.split)[0][0] for e in contest if e.chosen and e.family != BASELINE)
        if any(run.shares is None for run in runs):
            text += ". Samples are not paired, so intervals are wider than they need be"
        yield f"{text}."
    if split == "val" and _tuned(contest):
        yield "Without test scores gaps are those on validation, which flatter what it chose."
    if any("test" not in e.row and any("test" in t.row for t in e.trials[0]) for e in contest):
        yield "A test score is left out until `zoo test` has scored all of its seeds."
    if len(seeds) > 1:
        yield f"Some settings have only {seeds[0]} of the {seeds[-1]} seeds."
    if REPEAT in group.keys:
        yield "Runs with the same settings and seed have other scores, so they are kept apart."
    if labels := sorted({e.row["label"] for e in group.entries if e.row.get("approximate")}):
        yield f"Approximate: {', '.join(labels)}."
    if group.data.is_of_format_1:
        yield "An earlier release computed these, before the corrections in the changelog."


def _score(entry: Entry) -> str:
    metric, row, split = entry.data.metric, entry.row, entry.split
    score = measured(row[split], row.get(f"{split}_stderr"), metric.name)
    return f"{SPLITS[split]} {metric.label} {score}"


def _settings(count: int) -> str:
    return f"{count:,} other setting{'s' * (count > 1)}"


def _name(entry: Entry) -> str:
    return predictor_name(entry.row)


def _opening(entry: Entry) -> str:
    return "T" + _name(entry)[1:]

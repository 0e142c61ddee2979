"""Runs checks, and reports them in the terminal and in one page."""

import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import matplotlib

from zoo.report.folder import write_page
from zoo.report.pictures.canvas import STYLE
from zoo.report.pictures.files import picture_of
from zoo.report.results import Picture
from zoo.runtime.seeding import kept_generators
from zoo.verification import CHECKS
from zoo.verification.findings import COLUMNS, Evidence, Finding


class Verdict(NamedTuple):
    name: str
    claim: str
    findings: Sequence[Finding] = ()
    picture: Picture | None = None
    error: Exception | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and all(finding.holds for finding in self.findings)


def gather(name: str, seed: int) -> Evidence:
    """A check draws the same numbers whichever others run."""
    check = getattr(import_module(f"zoo.verification.{CHECKS[name][0]}"), name)
    with kept_generators(seed):
        return check()


def verify(names: Sequence[str], page: Path, seed: int) -> list[Verdict]:
    verdicts = []
    for name in names:
        print(f"{name}: {CHECKS[name][1]}", flush=True)
        start = time.process_time()
        verdicts.append(verdict := _judge(name, seed))
        _print(verdict, time.process_time() - start)
    template = "verification/verify.html.jinja"
    write_page(page, template, verdicts=verdicts, columns=COLUMNS, seed=seed)
    return verdicts


def _judge(name: str, seed: int) -> Verdict:
    """A check that raises an error has failed, and the others still run."""
    verdict = Verdict(name, CHECKS[name][1])
    try:
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            findings, figure, caption = gather(name, seed)
            verdict = verdict._replace(findings=findings)
            return verdict._replace(picture=picture_of(figure, caption))
    except Exception as error:
        return verdict._replace(error=error)


def _print(verdict: Verdict, seconds: float) -> None:
    if verdict.findings:
        for cells in (COLUMNS, *(finding.cells() for finding in verdict.findings)):
            print("  {:<46}{:>10}{:>14}{:>11}  {}".format(*cells))
    if verdict.error:
        print(f"  {type(verdict.error).__name__}: {verdict.error}")
    print(f"  {'passed' if verdict.passed else 'FAILED'}, in {seconds:.1f} CPU seconds\n")

"""What a comparison or a study prints at its end, and its exit status."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zoo.comparison.studies.study import Study
    from zoo.report.results import Failure


def finish_study(study: Study) -> int:
    """Run it. Of several processes, only the first tells the results and the errors."""
    try:
        report = study.run()
    except Exception:
        if study.is_first:
            raise
        return 1
    if report is None:
        return 0  # a launcher would kill the first, which is still writing
    report.print()
    return tell(study.failures)


def tell(failures: list[Failure]) -> int:
    for failure in failures:
        if os.environ.get("ZOO_DEBUG"):
            raise failure.error
        print(f"zoo: error: {failure.subject}: {failure.message}", file=sys.stderr)
    return 1 if failures else 0

"""`zoo report`."""

import argparse
from pathlib import Path


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog = (
        "Settings that differ become columns, seeds are averaged, and validation chooses. It "
        "writes report.html, and in paper/ CSV, Markdown, PDF figures, and LaTeX tables that need "
        "the packages booktabs, graphicx and longtable."
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUNS", help="run folders, studies, or folders that hold those"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="default: the study's folder if one is named, or else report"
    )
    options = parser.parse_args(argv)
    first = Path(options.runs[0]).expanduser()
    is_study = len(options.runs) == 1 and (first / "study.json").is_file()

    from zoo.report.studies import report_runs

    report = report_runs(options.runs, options.out or (first if is_study else "report"))
    report.print()
    return 0 if report.rows else 1

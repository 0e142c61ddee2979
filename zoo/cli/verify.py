"""`zoo verify`."""

import argparse
import os
from pathlib import Path

from zoo.errors import suggest
from zoo.runtime.starting import starting
from zoo.verification import CHECKS


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "checks:\n" + "\n".join(
        f"  {name:<13}{claim}" for name, (_, claim) in CHECKS.items()
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument(
        "--out", default="runs", metavar="DIR", help="for verify.html (default: runs)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    options = parser.parse_args(argv)
    names = list(dict.fromkeys(name.lower() for name in options.checks or CHECKS))
    for name in names:
        if name not in CHECKS:
            raise ValueError(f"There is no check {name!r}. {suggest(name, CHECKS)}")
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2^32 - 1, not {options.seed}")
    page = Path(options.out).expanduser() / "verify.html"
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"Cannot make the folder {page.parent}: {error.strerror}. Choose another --out."
        ) from error

    with starting():
        from zoo.verification.run import verify

    failed = [verdict for verdict in verify(names, page, options.seed) if not verdict.passed]
    print(f"{len(names) - len(failed)} of {len(names)} passed. The pictures are in {page}")
    for verdict in failed:
        if verdict.error and os.environ.get("ZOO_DEBUG"):
            raise verdict.error
        print(f"FAILED: {verdict.name}")
    return 1 if failed else 0

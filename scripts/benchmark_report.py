"""The CPU time of `zoo report` from a cold start, beside joining the same files with pandas.

Run `python scripts/benchmark_report.py [--runs 100 1000]`. One short comparison is copied with
other settings and scores: once as a grid on one split, and once with a split for each run.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import zoo

BY_HAND = """
import json, pathlib, sys, pandas as pd
rows = [
    json.loads(file.with_name("run.json").read_text())["settings"] | row
    for file in pathlib.Path(sys.argv[1]).glob("*/results.json")
    for row in json.loads(file.read_text())["rows"]
]
keys = [f"digits-continuous-mlp: {key}" for key in ("model.width", "task.optimizer.init_args.lr")]
pd.DataFrame(rows).groupby([*keys, "label"])[["val", "test"]].mean().to_csv()
"""
NAME = "digits-continuous-mlp"


def copies(run: Path, folder: Path, count: int, has_one_split: bool) -> None:
    """Write what a report reads, for ten widths, as many rates as it takes, and two seeds."""
    random = np.random.default_rng(0)
    for index in range(count):
        record, results = (json.loads((run / f"{n}.json").read_text()) for n in ("run", "results"))
        changes = {"seed_everything": index % 2, "model.width": 8 * (1 + index // 2 % 10)}
        changes["task.optimizer.init_args.lr"] = round(1e-4 * 1.15 ** (index // 20), 7)
        if not has_one_split:
            changes["data.seed"] = index
            for split in record["data"][NAME]["network"]["splits"].values():
                split["sums"] = {k: [*random.normal(size=2), 1e-9] for k in split["sums"]}
        record["settings"] |= {f"{NAME}: {key}": value for key, value in changes.items()}
        val, test = random.normal(0.9, 0.01, 2)
        results["rows"][0] |= {"val": val, "test": test, "seed": index % 2}
        (own := folder / f"run-{index}" / NAME).mkdir(parents=True)
        (own / "predictions").symlink_to(run / NAME / "predictions")
        for name, document in {"run": record, "results": results}.items():
            own.with_name(f"{name}.json").write_text(json.dumps(document, indent=1))


def seconds(*words: object) -> float:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[100, 1000])
    counts = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        zoo.compare("digits/continuous-mlp", out=run, trainer={"max_epochs": 1})
        print("runs  splits  zoo report  zoo.results  by hand")
        for count in counts:
            for splits in 1, count:
                copies(run, folder := Path(scratch, f"{count}-{splits}"), count, splits == 1)
                report = seconds("-m", "zoo", "report", folder, "--out", f"{folder}-report")
                frame = seconds("-c", "import sys, zoo; zoo.results(sys.argv[1])", folder)
                plain = seconds("-c", BY_HAND, folder)
                print(f"{count:4}  {splits:6}  {report:8.1f} s  {frame:9.1f} s  {plain:5.1f} s")


if __name__ == "__main__":
    main()

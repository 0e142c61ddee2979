"""Peak memory and CPU time of `zoo predict` on a generated survey, and a check of what it wrote.

python scripts/benchmark_survey.py --points 50_000_000 --folder /tmp/survey
"""

import argparse
import math
import resource
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np

CHUNK = 1_000_000
CORNER = np.array([500_000.0, 5_400_000.0, 0.0])
WKT = 'PROJCS["WGS 84 / UTM zone 32N",UNIT["metre",1],AUTHORITY["EPSG","32632"]]'


def generate(path: Path, points: int, density: float) -> None:
    """A square of rolling ground with houses and woods, flown in strips."""
    rng, side = np.random.default_rng(0), math.sqrt(points / density)
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = CORNER, np.full(3, 0.001)
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(WKT))
    header.global_encoding.wkt = True
    with laspy.open(path, "w", header=header) as writer:
        for start in range(0, points, CHUNK):
            count = min(CHUNK, points - start)
            x = np.sort(rng.uniform(0, side, count))
            y = rng.uniform(start, start + count, count) * side / points
            house = (x % 40 < 12) & (y % 30 < 10)
            tree = ~house & (np.sin(x / 9) * np.sin(y / 7) > 0.7) & (rng.random(count) < 0.7)
            z = 300 + 8 * np.sin(x / 150) * np.cos(y / 200) + rng.normal(0, 0.02, count)
            z += 7 * house + tree * rng.uniform(2, 9, count)
            record = laspy.ScaleAwarePointRecord.zeros(count, header=header)
            record.x, record.y, record.z = x + CORNER[0], y + CORNER[1], z
            record.intensity = (65535 * rng.beta(3, 7, count)).astype(np.uint16)
            record.classification = np.select([house, tree], [6, 5], 2)
            record.gps_time = (start + np.arange(count)) * 1e-6
            writer.write_points(record)


def check(survey: Path, labelled: Path) -> None:
    with laspy.open(survey) as before, laspy.open(labelled) as after:
        assert after.header.point_count == before.header.point_count
        assert (after.header.offsets == before.header.offsets).all()
        assert (after.header.scales == before.header.scales).all()
        assert after.header.vlrs.get("WktCoordinateSystemVlr")[0].string == WKT
        for old, new in zip(before.chunk_iterator(CHUNK), after.chunk_iterator(CHUNK), strict=True):
            assert all((old.array[name] == new.array[name]).all() for name in old.array.dtype.names)
            assert (new["probability"] > 0).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kitti/pccn-segmentation")
    parser.add_argument("--points", type=int, default=50_000_000)
    parser.add_argument("--density", type=float, default=50, help="points a square metre")
    parser.add_argument("--folder", type=Path, required=True, help="needs 150 bytes a point")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    survey, out = options.folder / "survey.las", options.folder / "predictions"
    generate(survey, options.points, options.density)
    command = ["zoo", "predict", options.model, survey, "--out", out, "--device", "cpu"]
    subprocess.run([sys.executable, "-m", *command], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    check(survey, out / survey.name)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{options.points:,} points: {usage.ru_utime + usage.ru_stime:.0f} s of CPU, "
        f"{peak / 1e9:.2f} GB at the peak. Every point has a label and its own attributes."
    )


if __name__ == "__main__":
    main()

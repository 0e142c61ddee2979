"""The time of a U-Net twin's features on a scan, and on one with ten times the points.

The scans are rolling ground of one density. Times are this process's CPU time, with the search
for windows, and the least of three.
"""

import argparse
import time

import torch
from torch_geometric.data import Data

import zoo

POINTS_A_SQUARE_METRE = 64


def ground(points: int) -> Data:
    plan = torch.rand(points, 2) * (points / POINTS_A_SQUARE_METRE) ** 0.5
    return Data(pos=torch.cat([plan, plan.sin().prod(1, keepdim=True) / 2], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=12_000, help="of the smaller scan")
    parser.add_argument("--rank", type=int, default=1024)
    args = parser.parse_args()
    torch.manual_seed(0)
    kernel = zoo.infinite_width(zoo.models.PCCNSegmentation(0, 19), progress=False)
    features = kernel.features(["nngp"], args.rank).fit(ground(2 * args.points))

    def seconds(scan: Data) -> float:
        start = time.process_time()
        features.distinct(scan)
        return time.process_time() - start

    sizes = args.points, 10 * args.points
    small, large = (min(seconds(ground(points)) for _ in range(3)) for points in sizes)
    print(f"{sizes[0]:,} points take {small:.3f} s, and {sizes[1]:,} take {large:.3f} s")
    print(f"Ten times the points take {large / small:.1f} times as long")


if __name__ == "__main__":
    main()

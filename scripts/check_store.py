"""Kills a Gram job at random moments, and times two ranks against one.

python scripts/check_store.py kills
python scripts/check_store.py ranks
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
import uuid
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from torch import distributed as dist

import zoo
from zoo.models import ConvNet

KILLS, ROUNDS, PATIENCE = 20, 3, 600
SAMPLES = {"kills": 1536, "ranks": 4096}
BLOCKS = {"kills": 64, "ranks": 512}


def work(check: str, store: Path, meeting: Path, rank: int, ranks: int) -> None:
    """One rank of one thread, on the depth-3 flatten CNTK. The first leaves the job's time."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    kernel = zoo.infinite_width(ConvNet((3, 32, 32), 1, depth=2, readout="flatten"), progress=False)
    x = torch.randn(SAMPLES[check], 3, 32, 32)
    kernel(x[:1])  # loads the compiled loops
    dist.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=ranks)
    dist.barrier()
    meeting.with_suffix(".started").touch()
    start = time.perf_counter()
    try:
        zoo.GramStore(store, distributed=True, block=BLOCKS[check]).compute(kernel, x)
    except ConnectionError:
        sys.exit(1)
    if rank == 0:
        store.with_suffix(".seconds").write_text(str(time.perf_counter() - start))


def launch(check: str, store: Path, ranks: int) -> list[BaseProcess]:
    """It returns once the job has started."""
    context, meeting = multiprocessing.get_context("forkserver"), store.with_name(uuid.uuid4().hex)
    context.set_forkserver_preload(
        ["zoo.kernels.gram.store", "zoo.models", "zoo.kernels.backends.numba.stack"]
    )
    jobs: list[BaseProcess] = [
        context.Process(target=work, args=(check, store, meeting, rank, ranks), daemon=True)
        for rank in range(ranks)
    ]
    for job in jobs:
        job.start()
    while not meeting.with_suffix(".started").exists() and all(job.is_alive() for job in jobs):
        time.sleep(0.005)
    return jobs


def wait_for(jobs: list[BaseProcess]) -> None:
    for job in jobs:
        job.join(PATIENCE)
        if job.is_alive():
            sys.exit("A rank hangs")


def run(check: str, store: Path, ranks: int) -> float:
    wait_for(launch(check, store, ranks))
    return float(store.with_suffix(".seconds").read_text())


def require_same(one: Path, other: Path) -> None:
    (ours,), (theirs,) = zoo.GramStore(one).values(), zoo.GramStore(other).values()
    if not all(torch.equal(a.dense(), b.dense()) for a, b in zip(ours, theirs, strict=True)):
        sys.exit("The matrices differ")
    print("The matrices are the same, bit for bit")


def kills(folder: Path) -> None:
    seconds, store = run("kills", folder / "whole", 1), folder / "killed"
    random.seed(0)
    for _ in range(KILLS):
        jobs = launch("kills", store, random.randint(1, 3))
        time.sleep(random.uniform(0, 1.5 * seconds / KILLS / len(jobs)))
        victims = random.choice([jobs, [random.choice(jobs)]])
        for job in victims:
            job.kill()
        wait_for(jobs)
        if store.with_suffix(".seconds").exists():
            sys.exit("The job ended before the last kill: raise its samples")
        print(f"Killed {len(victims)} of {len(jobs)} at {len(list(store.rglob('*.npz')))} tiles")
    run("kills", store, 2)
    require_same(store, folder / "whole")


def ranks(folder: Path) -> None:
    rounds = [[run("ranks", folder / f"{r}-{n}", n) for n in (1, 2)] for r in range(ROUNDS)]
    one, two = map(min, zip(*rounds, strict=True))
    print(f"One rank {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as fast")
    require_same(folder / "0-1", folder / "0-2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=SAMPLES)
    with tempfile.TemporaryDirectory() as scratch:
        {"kills": kills, "ranks": ranks}[parser.parse_args().check](Path(scratch))

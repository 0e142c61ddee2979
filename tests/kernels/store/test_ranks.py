"""Real processes, with gloo on loopback."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch import distributed as dist

import zoo
from zoo.kernels.gram.store.matrix import TiledMatrix
from zoo.models import ConvNet


def job(seed=0):
    torch.manual_seed(seed)
    return zoo.infinite_width(ConvNet((2, 6, 6), 1, 16)), torch.randn(40, 2, 6, 6)


def rank_of(rank, ranks, folder, mishap):
    """Notes each tile that it computes, and how it ends."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/{ranks}{mishap}", rank=rank, world_size=ranks)
    compute, log, done = TiledMatrix.compute, folder / f"{ranks}-{rank}.log", []

    def noted(self, row, column):
        if rank == 1 and len(done) == 2 and mishap == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1 and mishap == "full":
            raise OSError("No space left")
        compute(self, row, column)
        done.append(self.entries(row, column))

    TiledMatrix.compute = noted
    grams = folder / (f"grams{rank}" if mishap == "apart" else "grams")
    try:
        zoo.GramStore(grams, distributed=True, block=4).compute(*job(rank * (mishap == "seed")))
        log.write_text(str(sum(done)))
    except (OSError, ValueError) as error:
        log.write_text(str(error))


def launch(ranks, folder, mishap=None, name="tests.kernels.store.test_ranks"):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["zoo.kernels.gram.store", "zoo.models", "zoo.kernels.backends.numba.stack"]
    )
    call = f"import {name}; {name}.rank_of(*given)"
    givens = [{"given": (rank, ranks, folder, mishap)} for rank in range(ranks)]
    processes = [context.Process(target=exec, args=(call, given), daemon=True) for given in givens]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    assert not any(process.is_alive() for process in processes)
    return [log.read_text() for log in sorted(folder.glob(f"{ranks}-*.log"))]


def assert_complete_and_as_on_one_rank(folder):
    (ours,) = zoo.GramStore(folder / "grams").values()
    theirs = zoo.GramStore(folder / "alone", block=4).compute(*job())
    assert all(torch.equal(a.dense(), b.dense()) for a, b in zip(ours, theirs, strict=True))


def test_ranks_share_the_half_evenly(tmp_path):
    first, second = map(int, launch(2, tmp_path))
    assert (first + second, abs(first - second) <= 10) == (40 * 41 // 2, True)
    assert_complete_and_as_on_one_rank(tmp_path)


def test_a_dead_rank_ends_the_job_and_other_ranks_go_on_from_it(tmp_path):
    (message,) = launch(2, tmp_path, "killed")
    assert "Another rank has died" in message
    assert sum(map(int, launch(3, tmp_path))) <= 40 * 41 // 2 - 2 * 16
    assert_complete_and_as_on_one_rank(tmp_path)


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [("full", "No space left"), ("seed", "ranks differ"), ("apart", "that all ranks share")],
)
def test_every_rank_stops_with_the_cause(mishap, cause, tmp_path):
    assert [cause in message for message in launch(2, tmp_path, mishap)] == [True, True]

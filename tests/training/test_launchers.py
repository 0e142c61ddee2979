"""The launchers in scripts/, with stand-ins for the programs that they call."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from datamodules import download

SCRIPTS = Path(__file__).parents[2] / "scripts"


def calls(script, srun_then="", words=(), **variables):
    for name in ("zoo", "torchrun", "srun", "scancel", "scontrol"):
        then = {"srun": srun_then, "scancel": "touch signalled"}.get(name, "")
        Path(name).write_text(f"#!/bin/sh\nprintf '%s|' {name} \"$@\"; echo; {then}")
        Path(name).chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", **variables}
    command = [SCRIPTS / script, "fit", "my recipe.yaml", *words]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize("status", [0, 143])
@pytest.mark.parametrize("time_is_up", [False, True])
def test_a_slurm_job_is_requeued_if_its_time_is_up_and_it_is_not_finished(time_is_up, status):
    warned = "kill -USR1 $PPID; until [ -e signalled ]; do sleep 0.05; done; " * time_is_up
    ended, (srun, *rest) = calls("train_slurm.sh", f"{warned}exit {status}", SLURM_JOB_ID="7")
    assert ended == status
    assert srun == ("srun|--kill-on-bad-exit=1|zoo|fit|--out|runs/job-7|my recipe.yaml|")
    expected = ["scancel|--signal=USR1|7|", "scontrol|requeue|7|"][: 2 if status else 1]
    assert rest == expected * time_is_up


def test_a_job_of_an_array_leaves_its_siblings_alone_and_passes_its_resources_on():
    slurm = {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "0"}
    slurm |= {"CPUS_PER_TASK": "8", "GPUS_PER_TASK": "1"}
    warned = "kill -USR1 $PPID; until [ -e signalled ]; do sleep 0.05; done; exit 138"
    _, (srun, *rest) = calls("train_slurm.sh", warned, **{f"SLURM_{k}": slurm[k] for k in slurm})
    assert "|--cpus-per-task=8|--gpu-bind=none|zoo|" in srun
    assert rest == ["scancel|--signal=USR1|7_0|", "scontrol|requeue|7_0|"]


@pytest.mark.parametrize(
    ("words", "job"), [([], 8), (["--vary", "model.width=8,16"], 7), (["--seeds", "3"], 7)]
)
def test_the_tasks_of_an_array_have_one_folder_only_for_a_study(words, job):
    slurm = {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    assert f"|--out|runs/job-{job}|" in calls("train_slurm.sh", words=words, **slurm)[1][0]


def test_the_other_launchers_pass_the_command_on():
    _, (words,) = calls("train_devices.sh", DEVICES="2")
    assert words == "zoo|fit|my recipe.yaml|--trainer.devices|2|"
    _, (words,) = calls("train_torchrun.sh", NODES="2", NODE_RANK="1", MASTER_ADDR="first")
    assert "|--nnodes|2|--node-rank|1|--master-addr|first|" in words
    assert words.endswith("|zoo|fit|my recipe.yaml|")


def test_two_jobs_may_unpack_one_archive_at_once(monkeypatch):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("set/file", "content")

    def meanwhile(*_):
        monkeypatch.setattr(download, "_matches", lambda *_: True)
        download.unpack(Path("a.zip"), Path("set"))
        return True

    monkeypatch.setattr(download, "_matches", meanwhile)
    download.unpack(Path("a.zip"), Path("set"))
    assert Path("set/file").read_text() == "content"

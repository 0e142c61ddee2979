"""Every command and public function on a simulated GPU, all in one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zoo
from zoo.cli import _COMMANDS

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and torch.version.cuda and shutil.which("cc")),
    reason="The simulation takes Linux, torch's CUDA build and a C compiler",
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    library = folder / "no_streams.so"
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", library, HERE / "no_streams.c"])
    environment = os.environ | {"LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.check_call([sys.executable, HERE / "uses.py"], cwd=folder, env=environment)
    return json.loads((folder / "report.json").read_text())


def test_the_simulation_notices_each_kind_of_fault(report):
    faults = " ".join(report["misuse"]["faults"])
    for words in "mixes devices", "NumPy", "pickled", "generator", "integers":
        assert words in faults


def test_no_use_fails_or_misplaces_a_tensor(report):
    uses = {name: use for name, use in report.items() if name != "misuse"}
    assert {name: use["error"] for name, use in uses.items() if use["error"]} == {}
    assert {name: use["faults"] for name, use in uses.items() if use["faults"]} == {}
    assert [name for name, use in uses.items() if not use["operations"]] == ["without_a_device"]


def test_every_command_and_public_name_is_used(report):
    used = {name for use in report.values() for name in use["names"]}
    assert used == {*zoo.__all__, *(f"zoo {command}" for command in _COMMANDS)}

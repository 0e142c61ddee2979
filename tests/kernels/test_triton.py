"""The Triton back end without a GPU. Its interpreter is chosen at import, so each has a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")

ROOT = Path(__file__).parents[2]
# The interpreter takes minutes for all the fused tests. These have each kind of layer.
INTERPRETED = {
    "triton_guards": [""],
    "stored_cases": ["::test_fused[conv_myrtle]", "::test_fused[conv_residual]"],
    "fused": [
        *(f"::test_random_architectures[{seed}]" for seed in (2, 8, 9)),
        "::test_blank_regions_and_duplicates[False-gap]",
    ],
    "fused_steps": [
        "::test_whole_models[float32-stride, norm]",
        "::test_a_plain_step_leaves_the_others_fused[last-flatten]",
    ],
    "faint_signals": ["::test_each_dual_is_as_accurate_as_float64[gelu]"],
    "fused_graphs": [
        f"::test_small_and_unscaled_images[1-{name}]"
        for name in ("gelu", "erf", "sin", "abs", "sign", "<lambda>")
    ],
}


def output_of(*arguments, **environment):
    ours = os.environ | environment
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=ours, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_the_fused_tests_pass_in_the_interpreter():
    tests = [
        f"tests/kernels/test_{f}.py{name}" for f, names in INTERPRETED.items() for name in names
    ]
    assert "skipped" not in output_of("-m", "pytest", "-q", *tests, TRITON_INTERPRET="1")


def test_it_compiles_without_spills(tmp_path):
    """The compiler refuses much that the interpreter takes."""
    command = "scripts/compile_triton.py", "--networks", "pooled", "mixed", "--sm", "90"
    table = output_of(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert [line.split(" | ")[4] for line in table.splitlines()[2:]] == ["0"] * 3

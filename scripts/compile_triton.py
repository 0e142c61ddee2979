"""Compiles the Triton kernels for sm_80 and sm_90, with no GPU, and reads the machine code.

For each kernel that a tile of a network launches: registers a thread, bytes spilled, and the
instructions in the loop over layers, for each row of a slab. Where a stage has one kind of layer,
that is what one pair of pixels costs in one layer.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import zoo
from zoo.kernels import Kernel
from zoo.kernels.backends.matching import segment_up_to
from zoo.kernels.backends.triton import slabs, stack
from zoo.kernels.tracing.compiled import Compiled


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Apply(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def layers(count: int, inputs: int = 4, padding: int = 1, activation: Any = nn.ReLU) -> list:
    convolutions = (nn.Conv2d(4 if i else inputs, 4, 3, padding=padding) for i in range(count))
    return [part for conv in convolutions for part in (conv, activation())]


def twin(name: str, backend: Any = "auto") -> tuple[Kernel, int]:
    """One of `NETWORKS`, and the side of its images."""
    blocks = [Residual(nn.ReLU(), *layers(2)[:-1]) for _ in range(4)]
    norms = nn.Conv2d(4, 4, 2, 2), nn.Sigmoid(), nn.GroupNorm(1, 4), *layers(1)[:1]
    norms += nn.LayerNorm([4, 4, 4]), nn.GELU()
    smooth = nn.Conv2d(4, 4, 1), Apply(torch.erf), *layers(1, activation=lambda: Apply(torch.sin))
    hidden = {
        "Myrtle": [*layers(3, 3), nn.AvgPool2d(2), *layers(3), nn.AvgPool2d(2), *layers(3)],
        "residual": [layers(1, 3)[0], *blocks, nn.ReLU()],
        "unpadded": layers(5, 3, padding=0),
        "GELU": layers(5, 3, activation=nn.GELU),
        "tanh": layers(5, 3, activation=nn.Tanh),
        "GroupNorm": layers(5, 3, activation=lambda: nn.Sequential(nn.GroupNorm(1, 4), nn.ReLU())),
        "strided": [*layers(2, 3), nn.Conv2d(4, 4, 3, 2, 1), nn.ReLU(), *layers(2)],
        "norms": [*layers(1, 3), *norms],
        "mixed": [*layers(2, 3, 0, nn.LeakyReLU)[:-1], blocks[0], nn.AvgPool2d(2), *smooth],
    }.get(name, layers(20, 3))
    side = {"mixed": 8, "norms": 8, "28x28": 28, "64x64": 64}.get(name, 32)
    pool, features = (nn.Identity(), side**2) if name == "flatten" else (nn.AdaptiveAvgPool2d(1), 1)
    model = nn.Sequential(*hidden, pool, nn.Flatten(), nn.Linear(4 * features, 1))
    return zoo.infinite_width(model, "ntk", 2**0.5, 0.1, backend=backend, progress=False), side


NETWORKS = (
    *(
        "pooled",
        "flatten",
        "Myrtle",
        "residual",
        "unpadded",
        "GELU",
        "tanh",
        "GroupNorm",
        "strided",
    ),
    *("28x28", "64x64", "mixed", "norms"),
)


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]

    @property
    def name(self) -> str:
        *_, after, totals, form = self.arguments
        job = "records" if after is None and totals is None else "stage"
        job = "pooling to" if self.kernel is slabs.pool else job
        return f"{job} {form.rows.value}x{form.columns.value}"

    def compiled(self, capability: int) -> Any:
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        return self.kernel.warmup(*self.arguments, grid=(1,), **stack.OPTIONS)


class DryStack(stack.Stack):
    """Takes the usual way to each launch, and only notes it."""

    launches: list[Launch]

    def _launch(self, kernel: Any, threads: int, *arguments: Any) -> None:
        self.launches.append(Launch(kernel, arguments))

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype or self.dtype)


def launches(name: str, dtype: torch.dtype) -> dict[str, Launch]:
    kernel, side = twin(name)
    x = torch.ones(1, 3, side, side)
    steps = Compiled(kernel._trace, x).steps
    found = next(filter(None, map(segment_up_to, reversed(steps))))
    dry = DryStack(found.convolutions, dtype, x.device)
    dry.launches = []
    dry.own(dry.records(x.flatten(2)), None)
    return {launch.name: launch for launch in dry.launches}


def read(binary: Any) -> tuple[int, int, Counter[str]]:
    """Registers, bytes of spills, and the opcodes of the longest loop."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, sass = (
            subprocess.run([tool, flag, path], check=True, capture_output=True, text=True).stdout
            for flag in ("-res-usage", "-sass")
        )
    registers, spilled = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", sass)
    jumps = [
        range(int(operands.split()[-1], 16), int(address, 16) + 1)
        for address, opcode, operands in lines
        if opcode == "BRA"
    ]
    loop = max(jumps, key=len)
    return registers, spilled, Counter(op for address, op, _ in lines if int(address, 16) in loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--sm", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--all", action="store_true", help="show records and pooling too")
    parser.add_argument("--opcodes", action="store_true", help="count each kind of instruction")
    parser.add_argument("--float64", action="store_true", help="the kernels of faint signals")
    options = parser.parse_args()
    dtype = torch.float64 if options.float64 else torch.float32
    print("| network | kernel | target | registers | bytes spilled | instructions a row |")
    print("|---|---|---|---|---|---|")
    for name in options.networks:
        for (job, launch), capability in product(launches(name, dtype).items(), options.sm):
            if not (options.all or job.startswith("stage")):
                continue
            registers, spilled, opcodes = read(launch.compiled(capability))
            rows = launch.arguments[-1].rows.value
            cost = "" if job.startswith("pooling") else f"{opcodes.total() / rows:.1f}"
            print(f"| {name} | {job} | sm_{capability} | {registers} | {spilled} | {cost} |")
            if options.opcodes:
                print(*(f"{op} {n / rows:.1f}" for op, n in opcodes.most_common()), sep=", ")


if __name__ == "__main__":
    main()

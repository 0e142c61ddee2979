"""What a long job will cost, in words."""

import torch

from zoo.runtime.memory import held_bytes

LONG_SECONDS = 60


def estimate(seconds: float, entries: int, ranks: int, disk: int, device: torch.device) -> str:
    memory = f"{held_bytes() / 1e9:,.1f} GB of memory"
    if device.type == "cuda":
        memory += f", and {torch.cuda.max_memory_reserved(device) / 1e9:,.1f} GB on its GPU"
    return (
        f"By its first tile, this job takes about {duration(seconds)} for {entries:,} entries on "
        f"{ranks} rank{'s' * (ranks > 1)}, and {disk / 1e9:,.1f} GB of disk. A rank takes {memory}."
    )


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} seconds"

"""Read damaged files under a cap on memory and time: python -m tests.datamodules.points.fuzz DIR N

It fails on anything but a result or a DataError, and leaves the file that caused it in DIR.
"""

import logging
import random
import re
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from datamodules import DataError
from tests.datamodules.points.formats import WRITERS
from zoo.data.points.readers.files import explained, read_finite
from zoo.data.points.readers.streams import stream

WORDS = [
    b"-1",
    b"0",
    b"1",
    b"0.5",
    b"nan",
    b"inf",
    b"1e99",
    b"400000000",
    b"9" * 25,
    b"",
    b"list",
    b"x",
]
NUMBERS = [
    bytes(4),
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\0\0\0\x80",
    b"\0\0\0\x10",
    b"\xfe\xff\xff\xff",
]


def damaged(rng, data):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        word = rng.choice([word.span() for word in re.finditer(rb"[\w.]+", data)] or [(0, 0)])
        (start, stop), new = rng.choice(
            [
                ((start, start + 1), rng.randbytes(1)),
                ((start, start + 4), rng.choice(NUMBERS)),
                ((start, start + 4), rng.randbytes(4)),
                (word, rng.choice(WORDS)),
                ((start, start + rng.choice([0, 1, 9, 10**6])), rng.choice([b"", b"\n", b"/"])),
            ]
        )
        data = data[:start] + new + data[stop:]
    return data


def main(folder, rounds):
    logging.disable()
    memory = psutil.Process().memory_info().vms + 2**30
    seconds = int(time.process_time() + 20 + rounds / 10)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    outcomes = Counter()
    for suffix, write in WRITERS.items():
        rng, path = random.Random(0), folder / f"a{suffix}"
        for _ in range(rounds // 10):
            whole = write(rng)[0]
            for _ in range(10):
                path.write_bytes(data := damaged(rng, whole))
                try:
                    with explained(path):
                        if data:
                            stream(path, None)
                    contents = read_finite(path)[0]
                except DataError:
                    outcomes[suffix, "refused"] += 1
                    continue
                assert contents.pos.shape[1:] == (3,)
                assert all(len(v) == len(contents.pos) for v in contents.attributes.values())
                outcomes[suffix, "read"] += 1
        path.unlink()
    assert len(outcomes) == 2 * len(WRITERS), outcomes
    print(outcomes)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

"""Joins the ranks that a launcher has started, with sockets that the other nodes can reach."""

import ipaddress
import logging
import os
import socket
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

_log = logging.getLogger(__name__)

PATIENCE = timedelta(days=7)
"""For gloo, where a rank may wait for a download or a twin. A dead one closes its connection."""
STUCK = timedelta(minutes=30)
"""For joining, and for NCCL, which does not notice a dead rank and holds the GPUs meanwhile."""
_SILENT_SECONDS = 10


def join(device: torch.device) -> None:
    """Start torch's default group from the launcher's variables, with the device's backend."""
    store, rank, size = _rendezvous()
    store = dist.PrefixStore("zoo", store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _require_own_gpu(store, rank, size, device)
    _bind_gloo(store, rank, size)
    backend = dist.Backend.default_device_backend_map[device.type]
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=PATIENCE if backend == "gloo" else STUCK,
        device_id=None if device.type == "cpu" else device,
    )


def bind_gloo() -> None:
    """Have later gloo groups use the interface that reaches the master. All ranks must call it."""
    world: Any = dist.group.WORLD
    _bind_gloo(world.get_group_store(), dist.get_rank(), dist.get_world_size())


def _rendezvous() -> tuple[dist.Store, int, int]:
    """Wait for all ranks in a thread, since Python handles no signal while torch waits."""
    outcome: Future = Future()

    def meet() -> None:
        try:
            store, rank, size = next(dist.rendezvous("env://", timeout=STUCK))
            _exchange(store, "zoo/here", "", rank, size)
            outcome.set_result((store, rank, size))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=meet, daemon=True).start()
    awaited = "all {} ranks at {}:{}".format(
        *map(os.environ.get, ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    )
    mend = "Each of the launcher's tasks must run this command."
    seconds = 0
    while not wait([outcome], timeout=1).done:  # on Windows no signal ends a wait
        if (seconds := seconds + 1) == _SILENT_SECONDS:
            _log.warning("Waiting for %s. %s", awaited, mend)
    try:
        return outcome.result()
    except dist.DistError as error:
        raise ConnectionError(f"Could not gather {awaited}: {error}. {mend}") from error


def _exchange(store: dist.Store, name: str, value: str, rank: int, size: int) -> list[str]:
    """Every rank's value, before there is a group to gather them."""
    store.set(f"{name}/{rank}", value)
    return [text.decode() for text in store.multi_get([f"{name}/{r}" for r in range(size)])]


def _require_own_gpu(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    gpus = _exchange(store, "gpu", str(torch.cuda.get_device_properties(device).uuid), rank, size)
    if (count := len(set(gpus))) < size:
        raise ValueError(
            f"The launcher has started {size} ranks, which have only {count} "
            f"GPU{'s' * (count > 1)}. Start one rank for each GPU."
        )


def _bind_gloo(store: dist.Store, rank: int, size: int) -> None:
    """Left alone, gloo listens where the host's name points, which is often loopback.

    The master's name may be loopback on its own node too, so there the other nodes' address for it
    counts.
    """
    own = _route_to(os.environ.get("MASTER_ADDR", ""))[1]
    known = filter(None, [own, *_exchange(store, "master", own, rank, size)])
    master = min(known, key=lambda address: ipaddress.ip_address(address).is_loopback, default="")
    source = _route_to(master)[0]
    for name, addresses in psutil.net_if_addrs().items():
        if source and any(entry.address.partition("%")[0] == source for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _route_to(host: str) -> tuple[str, str]:
    """This machine's address on the way to a host, and the host's. Both are empty without a way.

    To connect a datagram socket only looks up the route, and sends nothing.
    """
    with suppress(socket.gaierror):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
        for family, kind, *_, address in found:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], str(address[0])
    return "", ""

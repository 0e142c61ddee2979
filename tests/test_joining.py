"""How ranks join, with stand-ins for routes and GPUs, and one rank on loopback."""

import os
import signal
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from zoo.runtime import joining, ranks
from zoo.runtime.signals import Interrupted, interruptible

CARDS = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "ib0": "192.0.2.7"}


@pytest.fixture
def first_of_two(monkeypatch):
    """The store, in which a test says what the second rank would."""
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1"})
    monkeypatch.setattr(joining, "_rendezvous", lambda: (store, 0, 2))
    monkeypatch.setattr(dist, "init_process_group", Mock())
    store = dist.HashStore()
    store.set("zoo/master/1", "127.0.0.1")
    return store


@pytest.mark.parametrize(
    ("ours", "theirs", "chosen", "expected"),
    [
        ("192.0.2.1", "127.0.1.1", None, "ib0"),
        ("127.0.1.1", "192.0.2.7", None, "ib0"),  # the master's node, by Debian's /etc/hosts
        ("127.0.1.1", "127.0.1.1", None, "lo"),
        ("192.0.2.1", "192.0.2.1", "eth9", "eth9"),
        ("", "", None, None),
    ],
)
def test_gloo_takes_the_interface_that_reaches_the_master(
    ours, theirs, chosen, expected, first_of_two, monkeypatch
):
    def route_to(host):
        address = ours if host == "master" else host
        return address and CARDS["lo" if address.startswith("127.") else "ib0"], address

    cards = {name: [SimpleNamespace(address=address)] for name, address in CARDS.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(joining, "_route_to", route_to)
    os.environ.update({"MASTER_ADDR": "master"}, **{"GLOO_SOCKET_IFNAME": chosen} if chosen else {})
    first_of_two.set("zoo/master/1", theirs)
    joining.join(torch.device("cpu"))
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_only_gloo_waits_for_days_and_no_two_ranks_share_a_gpu(first_of_two, monkeypatch):
    joining.join(torch.device("cpu"))
    assert os.environ["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")
    assert dist.init_process_group.call_args.kwargs["timeout"] == timedelta(days=7)

    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    first_of_two.set("zoo/gpu/1", "b")
    joining.join(torch.device("cuda:0"))
    (backend,), options = dist.init_process_group.call_args
    assert (backend, options["timeout"]) == ("nccl", timedelta(minutes=30))
    first_of_two.set("zoo/gpu/1", "a")
    with pytest.raises(ValueError, match="2 ranks, which have only 1 GPU"):
        joining.join(torch.device("cuda:0"))


def test_the_meeting_is_brief_but_its_connecting_is_not(monkeypatch):
    monkeypatch.setattr(ranks, "_groups", groups := {})
    monkeypatch.setattr(dist, "new_group", lambda backend, timeout: Mock(connecting=timeout))
    ranks.connect(0)
    assert groups["meeting"].connecting == timedelta(days=7)
    groups["meeting"].set_timeout.assert_called_once_with(ranks.MEETING)


def test_a_rank_that_waits_says_so_and_ends_on_a_signal_or_in_time(monkeypatch):
    def wait_alone():
        place = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        for name, value in (place | {"MASTER_PORT": find_free_network_port()}).items():
            monkeypatch.setenv(name, str(value))
        joining.join(torch.device("cpu"))

    monkeypatch.setattr(joining, "STUCK", timedelta(seconds=2))
    monkeypatch.setattr(joining, "_SILENT_SECONDS", 1)
    said = Mock(side_effect=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    monkeypatch.setattr(joining._log, "warning", said)
    with pytest.raises(Interrupted), interruptible():
        wait_alone()
    assert "all 2 ranks at 127.0.0.1" in said.call_args.args[1]
    said.side_effect = None
    with pytest.raises(ConnectionError, match="Could not gather all 2 ranks"):
        wait_alone()

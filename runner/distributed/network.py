"""Which network interface joins the nodes. Host names are not trusted: they often resolve to loopback."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from runner.errors import Failure

LOOPBACK = "127.0.0.1"
PROBE_S = 3
INFINIBAND = "32"  # ARPHRD_INFINIBAND
Offer = dict[str, Any]


def addresses() -> dict[str, str]:
    """This node's IPv4 address on each interface that is up, InfiniBand first and then the fastest."""
    links = psutil.net_if_stats()
    found = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and name in links and links[name].isup
    }
    order = sorted(found, key=lambda name: (not _is_infiniband(name), -links[name].speed, name))
    return {name: found[name] for name in order}


def machine() -> str:
    """Equal for processes that share one loopback."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")


def check_exists(interface: str) -> None:
    if interface != "auto" and interface not in (own := addresses()):
        choices = " or ".join(f"network.interface={name}" for name in own if name != "lo") or "network.interface=auto"
        raise Failure(f"{socket.gethostname()} has no interface {interface} that is up. Try {choices}.")


def listen(interface: str) -> socket.socket:
    """A socket on a free port. It is on all interfaces, unless for `lo`."""
    return socket.create_server((LOOPBACK if interface == "lo" else "", 0), backlog=socket.SOMAXCONN)


def offer(interface: str) -> Offer:
    """What other nodes need to try their ways here. A thread answers them, so that no backlog fills up."""
    listener = listen(interface)

    def answer() -> None:
        while True:
            with suppress(OSError):
                listener.accept()[0].close()

    threading.Thread(target=answer, name="probes", daemon=True).start()
    offered = {} if interface == "lo" else {name: ip for name, ip in addresses().items() if name != "lo"}
    return {"host": socket.gethostname(), "machine": machine(), "addresses": offered, "port": listener.getsockname()[1]}


def routes(offer: Offer) -> dict[str, tuple[str, str]]:
    """For each of the offering node's interfaces that answers: its address, and our interface that leads there."""
    if offer["machine"] == machine():
        return {"lo": (LOOPBACK, "lo")} | {name: (ip, name) for name, ip in offer["addresses"].items()}
    own = {ip: name for name, ip in addresses().items()}
    # An address that both nodes have, like Docker's bridge, would lead back here.
    candidates = {name: ip for name, ip in offer["addresses"].items() if ip not in own}

    def source(ip: str) -> str | None:
        try:
            with socket.create_connection((ip, offer["port"]), timeout=PROBE_S) as connection:
                return own.get(connection.getsockname()[0])
        except OSError:
            return None

    with ThreadPoolExecutor() as pool:
        ours = dict(zip(candidates, pool.map(source, candidates.values()), strict=True))
    found = {name: (candidates[name], via) for name, via in ours.items() if via}
    if not found:
        tried = ", ".join(f"{name} ({ip})" for name, ip in candidates.items()) or "lo"
        raise Failure(
            f"{socket.gethostname()} cannot reach rank 0 on {offer['host']}, at port {offer['port']} of {tried}. "
            "Check the firewall between the nodes, and that network.interface is not lo."
        )
    return found


def choose(interface: str, routes_of_ranks: list[dict[str, Any]]) -> str:
    """The interface of rank 0 that all ranks will use."""
    common = [name for name in routes_of_ranks[0] if all(name in routes for routes in routes_of_ranks)]
    wanted = [name for name in common if interface in ("auto", name)]
    if not wanted:
        cut_off = [rank for rank, routes in enumerate(routes_of_ranks) if interface not in routes]
        advice = f"Try network.interface={common[0]}." if common else "No one interface reaches them all."
        raise Failure(f"network.interface={interface} does not join rank 0 and ranks {cut_off}. {advice}")
    return wanted[0]


def _is_infiniband(name: str) -> bool:
    kind = Path("/sys/class/net", name, "type")
    return name.startswith("ib") or (kind.exists() and kind.read_text().strip() == INFINIBAND)

"""How ranks find each other: they share a key-value store, through which process groups connect."""

import json
import os
import shutil
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from runner.distributed import network
from runner.distributed.resolvers import Rank
from runner.errors import Failure
from runner.runs.folder import read_json, write_json

# The hang watch decides when to give up, since it can say who is missing.
FOREVER = timedelta(days=20)
_to_remove: list[str] = []


def meet(place: Rank, card: Path, interface: str, patience_s: float, private: str | None = None) -> dist.Store:
    """Called on every rank. Unless the environment names a master, rank 0 writes its address into `card`.

    It takes whichever port is free, so two jobs on one node never meet.
    """
    network.check_exists(interface)
    if place.master:
        return _at_master(place, patience_s)
    if place.rank == 0:
        return _open(place, card, interface, private)
    deadline = time.monotonic() + patience_s
    while card.name not in os.listdir(card.parent):  # listing renews what NFS has cached
        if time.monotonic() > deadline:
            raise Failure(
                f"rank 0 did not join within hang_timeout_s={patience_s:g}. If the nodes do not share "
                f"{card.parent.absolute()}, set MASTER_ADDR and MASTER_PORT."
            )
        time.sleep(0.005 if private else 0.1)
    address = read_json(card)
    if "file" in address:
        return _patient(dist.FileStore(address["file"], -1))
    host, _ = next(iter(network.routes(address).values()))
    return dist.TCPStore(host, address["store_port"], timeout=FOREVER)


def from_rank_0(store: dist.Store, place: Rank, word: dict[str, Any] | None, patience_s: float) -> dict[str, Any]:
    """Rank 0's `word`, on every rank. One with a `status` is its last, and it stays until all have heard."""
    try:
        if word is not None:
            store.set("word", json.dumps(word))
            if "status" in word:
                store.wait([f"heard/{rank}" for rank in range(1, place.size)], timedelta(seconds=min(patience_s, 30)))
                clean_up()
            return word
        store.wait(["word"], timedelta(seconds=patience_s))
    except RuntimeError:
        raise Failure(f"not all ranks joined within hang_timeout_s={patience_s:g}; rank 0 is needed first.") from None
    heard: dict[str, Any] = json.loads(store.get("word"))
    store.set(f"heard/{place.rank}", "")
    return heard


def agree_on_interface(store: dist.Store, place: Rank, interface: str) -> str:
    """Called on every rank. The name of this node's interface to the others."""
    if place.local_size == place.size:
        return "lo" if interface == "auto" else interface
    if place.rank > 0:
        routes = network.routes(json.loads(store.get("offer")))
        store.set(f"routes/{place.rank}", json.dumps(routes))
        return routes[store.get("interface").decode()][1]
    offer = network.offer(interface)
    store.set("offer", json.dumps(offer))
    others = [json.loads(store.get(f"routes/{rank}")) for rank in range(1, place.size)]
    chosen = network.choose(interface, [network.routes(offer), *others])
    store.set("interface", chosen)
    return chosen


def clean_up() -> None:
    for folder in _to_remove:
        shutil.rmtree(folder, ignore_errors=True)


def _open(place: Rank, card: Path, interface: str, private: str | None) -> dist.Store:
    if private or place.local_size == place.size:
        _to_remove.append(tempfile.mkdtemp(prefix="runner-", dir=private))
        file = os.path.join(_to_remove[-1], "store")
        store = _patient(dist.FileStore(file, -1))
        write_json(card, {"file": file})
        return store
    # Others probe a port of its own, because the store complains of callers that say nothing.
    offer, listener = network.offer(interface), network.listen(interface)
    port = listener.getsockname()[1]
    store = _serve(network.LOOPBACK, port, listener)
    write_json(card, offer | {"store_port": port})
    return store


def _at_master(place: Rank, patience_s: float) -> dist.Store:
    assert place.master
    host, port = place.master
    try:
        if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            only_here = place.local_size == place.size and socket.gethostbyname(host).startswith("127.")
            store = _serve(host, port, socket.create_server((host if only_here else "", port), backlog=4096))
        else:
            store = _patient(dist.TCPStore(host, port, timeout=timedelta(seconds=patience_s)))
    except (OSError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise Failure(f"rank 0 cannot be met at MASTER_ADDR={host} MASTER_PORT={port}: {reason}") from None
    # torchrun keeps one store over its restarts.
    return dist.PrefixStore(f"runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _serve(host: str, port: int, listener: socket.socket) -> dist.Store:
    return dist.TCPStore(
        host, port, is_master=True, timeout=FOREVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _patient(store: dist.Store) -> dist.Store:
    store.set_timeout(FOREVER)
    return store

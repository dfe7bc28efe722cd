"""Form the process group. The ranks meet through a file in the run's folder."""

import datetime
import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from launcher.base.files import wait_for, write_json
from launcher.distributed import addresses
from launcher.distributed.place import Place
from launcher.distributed.torch_internals import HashStore, TCPStore, set_default_timeout

# Ranks wait in a collective for as long as `prepare` takes. The watchdog is what times a run out.
_PATIENCE = datetime.timedelta(days=7)


@contextmanager
def process_group(backend: str, place: Place, folder: Path) -> Iterator[None]:
    store = _meet(place, folder) if place.size > 1 else HashStore()
    set_default_timeout(_PATIENCE)
    with without_preemption() if place.size > 1 else nullcontext():
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE
        )
        yield
        dist.destroy_process_group()


@contextmanager
def without_preemption() -> Iterator[None]:
    """Keep a thread that wakes up from taking the core of a running one. New threads inherit this.

    Where ranks fill the cores, gloo's network thread would otherwise displace the thread that
    holds a connection's lock, and then spin on that lock for a whole time slice.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # some sandboxes forbid it, which only costs speed
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _meet(place: Place, folder: Path) -> TCPStore:
    """The system picks the port, so no other run can have it."""
    card, names = (folder / f"{kind}-{place.attempt}.json" for kind in ("rendezvous", "last-node"))
    is_spread = place.size > place.local_size
    if is_spread and place.rank == place.size - 1:
        write_json(names, addresses.node_names())
    if place.rank:
        host, port = json.loads(wait_for(card))
        _guide_gloo(addresses.route_to(host))
        return TCPStore(host, port, place.size, timeout=_PATIENCE)
    if is_spread:
        host = addresses.reachable(lambda: json.loads(wait_for(names)))
    else:
        host = addresses.loopback()
    _guide_gloo(host)
    # Given no socket, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=addresses.family_of(host), backlog=place.size)
    port = listener.getsockname()[1]
    write_json(card, [host, port])
    store = TCPStore(
        host,
        port,
        place.size,
        is_master=True,
        timeout=_PATIENCE,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # in older ones, that server cannot take a socket
    )
    card.unlink()
    names.unlink(missing_ok=True)
    return store


def _guide_gloo(address: str | None) -> None:
    if address and (interface := addresses.interface_for_gloo(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

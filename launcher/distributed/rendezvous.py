"""Form the process group for the worker. Ranks find rank 0 through a file in the run's folder."""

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
from launcher.distributed.torch_internals.collectives import (
    HashStore,
    TCPStore,
    set_default_timeout,
)

# Ranks wait in a collective for as long as `prepare` takes. The watchdog is what times a run out.
_TIMEOUT = datetime.timedelta(days=7)


@contextmanager
def process_group(backend: str, place: Place, folder: Path) -> Iterator[None]:
    """Join the default process group, and destroy it afterwards unless there was an error."""
    store = _connect_store(place, folder) if place.size > 1 else HashStore()
    set_default_timeout(_TIMEOUT)
    with without_preemption() if place.size > 1 else nullcontext():
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.size, timeout=_TIMEOUT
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


def _connect_store(place: Place, folder: Path) -> TCPStore:
    """Start the store on rank 0, or connect to it. The system picks a free port."""
    address_file, names_file = (
        folder / f"{kind}-{place.attempt}.json" for kind in ("rendezvous", "last-node")
    )
    is_multi_node = place.size > place.local_size
    if is_multi_node and place.rank == place.size - 1:
        write_json(names_file, addresses.node_names())
    if place.rank:
        host, port = json.loads(wait_for(address_file))
        _set_gloo_interface(addresses.route_to(host))
        return TCPStore(host, port, place.size, timeout=_TIMEOUT)
    if is_multi_node:
        host = addresses.reachable(lambda: json.loads(wait_for(names_file)))
    else:
        host = addresses.loopback()
    _set_gloo_interface(host)
    # Given no socket, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=addresses.family_of(host), backlog=place.size)
    port = listener.getsockname()[1]
    write_json(address_file, [host, port])
    store = TCPStore(
        host,
        port,
        place.size,
        is_master=True,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # in older ones, that server cannot take a socket
    )
    address_file.unlink()
    names_file.unlink(missing_ok=True)
    return store


def _set_gloo_interface(address: str | None) -> None:
    if address and (interface := addresses.interface_for_gloo(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

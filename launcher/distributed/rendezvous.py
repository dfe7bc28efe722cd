"""Form the process group. The ranks meet through a file in the run's folder."""

import datetime
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from launcher.base.files import wait_for, write_json
from launcher.distributed.place import Place
from launcher.distributed.torch_internals import HashStore, TCPStore

# Ranks wait in a collective for as long as `prepare` takes. The watchdog is what times a run out.
_PATIENCE = datetime.timedelta(days=7)


@contextmanager
def process_group(backend: str, place: Place, folder: Path) -> Iterator[None]:
    store = _meet(place, folder) if place.size > 1 else HashStore()
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE
    )
    yield
    dist.destroy_process_group()


def _meet(place: Place, folder: Path) -> TCPStore:
    """The system picks the port, so no other run can have it."""
    card = folder / f"rendezvous-{place.attempt}.json"
    if place.rank:
        host, port = json.loads(wait_for(card))
        return TCPStore(host, port, place.size, timeout=_PATIENCE)
    host = "127.0.0.1" if place.size == place.local_size else _node_name()
    # Given no socket, the store would listen on every interface even on one machine.
    listener = socket.create_server(
        (host if host.startswith("127.") else "", 0), backlog=place.size
    )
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
    return store


def _node_name() -> str:
    """A name by which other nodes reach this one. SLURM's own need not be a host name."""
    for name in filter(None, map(os.environ.get, ("SLURMD_NODENAME", "MASTER_ADDR"))):
        try:
            socket.gethostbyname(name)
        except OSError:
            continue
        return name
    return socket.gethostname()

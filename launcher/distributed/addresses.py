"""Find the IPv4 or IPv6 address at which other ranks can connect to this one, for rendezvous.py."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from launcher.base.errors import Failure


def node_names() -> list[str]:
    """What this node may be called. SLURM's name for it need not be a host name."""
    return list(filter(None, [os.environ.get("SLURMD_NODENAME"), socket.gethostname()]))


def loopback() -> str:
    return next(_ours(["127.0.0.1", "::1"]))


def reachable(other_nodes_names: Callable[[], list[str]]) -> str:
    """An address of this node's that the other nodes can connect to.

    Many systems give their own host name a loopback address. Then it is the address from which
    this node would reach another, whose names are only asked for in that case.
    """
    if address := next((a for a in _ours(_on_chosen_network()) if not is_loopback(a)), None):
        return address
    names = [*node_names(), *filter(None, [os.environ.get("MASTER_ADDR")])]
    if address := next((a for a in _ours(_resolved(names)) if not is_loopback(a)), None):
        return address
    others = other_nodes_names()
    if address := next(filter(None, map(route_to, _resolved(others))), None):
        return address
    raise Failure(
        f"this node has no address for its names ({', '.join(names)}), and no route to "
        f"{', '.join(others)}.\nAdd a line that exports this node's address as MASTER_ADDR to "
        "cluster.setup."
    )


def _on_chosen_network() -> Iterator[str]:
    """This node's addresses on the interfaces that the user has chosen for gloo or for NCCL."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not chosen or chosen.startswith("^"):  # to NCCL, ^ starts a list of exclusions
        return
    import psutil

    interfaces = psutil.net_if_addrs()
    for wanted in chosen.removeprefix("=").split(","):
        # NCCL takes a name for a prefix.
        names = (
            [wanted] if wanted in interfaces else [n for n in interfaces if n.startswith(wanted)]
        )
        held = (a for name in names for a in interfaces[name])
        yield from _resolved(
            a.address for a in held if a.family in (socket.AF_INET, socket.AF_INET6)
        )


def route_to(address: str) -> str | None:
    """This node's end of the route to an address. Nothing is sent."""
    with suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
    return None


def interface_for_gloo(address: str) -> str | None:
    """The interface that has `address`, where gloo's own choice by the host name would be wrong."""
    by_name = next(_ours(_resolved([socket.gethostname()])), None)
    if is_loopback(address) or (by_name and not is_loopback(by_name)):
        return None
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if address in [a.address for a in held]), None)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _resolved(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        with suppress(OSError):
            found = (
                str(info[4][0]) for info in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
            )
            yield from (
                a for a in found if not (":" in a and ipaddress.ip_address(a).is_link_local)
            )


def _ours(addresses: Iterable[str]) -> Iterator[str]:
    """Those of the addresses that belong to this node, which are those that it can bind."""
    for address in addresses:
        try:
            with socket.socket(family_of(address)) as probe:
                probe.bind((address, 0))
        except OSError:
            continue
        yield address

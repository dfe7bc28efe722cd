"""Process groups, their stores, and the recorder of collectives."""

import json
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.distributed import distributed_c10d

# torch 2.13 has renamed it, and warns of the old name.
all_gather_into = (
    getattr(torch.distributed, "all_gather_single", None)
    or torch.distributed.all_gather_into_tensor
)


def default_store() -> Any:
    """The key-value store through which the ranks met."""
    return distributed_c10d._get_default_store()


def set_default_timeout(timeout: timedelta) -> None:
    """For groups that are made later, such as an engine's. NCCL's would get ten minutes."""
    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


def unfinished_collectives() -> dict[str, str]:
    """The first collective that this rank still waits for in each group, from torch's recorder.

    A key names a group and the collective's number in it. torch before 2.8 records none for gloo.
    """
    waiting: dict[str, tuple[str, str]] = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(torch._C._distributed_c10d, name, None)
        for entry in json.loads(dump(True, True)).get("entries", []) if dump else []:
            if not (entry.get("retired") or entry.get("is_p2p")):
                group, kind = entry["process_group"][0], entry["profiling_name"].partition(":")[2]
                sizes = f" of {entry['input_sizes']}" if kind in ("all_reduce", "broadcast") else ""
                waiting.setdefault(group, (f"{group}/{entry['collective_seq_id']}", kind + sizes))
    return dict(waiting.values())

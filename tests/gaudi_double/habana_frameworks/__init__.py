"""A double of Intel's bridge. It records its calls in $GAUDI_CALLS, and computes nothing."""

import json
import os
from pathlib import Path

WATCHED = ("ID", "HCCL_DISTRIBUTED_BACKEND", "PT_HPU_LAZY_MODE", "HLS_MODULE_ID", "RANK")


def record(call, **details):
    if folder := os.environ.get("GAUDI_CALLS"):
        entry = {"call": call, "environment": {n: os.environ.get(n) for n in WATCHED}, **details}
        with Path(folder, f"rank-{os.environ.get('RANK')}.jsonl").open("a") as file:
            print(json.dumps(entry), file=file)

"""A DDP script for `torchrun --max-restarts`, as torch's tutorial has it: HARDWARE CHECKPOINT."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from benchmarks.workloads import TracedGPT, adamw


def main(hardware: str, checkpoint: Path) -> None:
    device = torch.device(hardware, int(os.environ["LOCAL_RANK"]) if hardware == "cuda" else 0)
    # With the agent's store, a restarted group would find the first one's addresses.
    store, rank, size = next(rendezvous("env://"))
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    own_keys = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    backend = "nccl" if hardware == "cuda" else "gloo"
    dist.init_process_group(backend, store=own_keys, rank=rank, world_size=size)
    recipe, first = TracedGPT(), 1
    model = torch.nn.parallel.DistributedDataParallel(recipe.model().to(device))
    optimizer = adamw(model)
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in enumerate(recipe.batches(10**6, rank, size), start=first):
        recipe.step = step
        recipe.loss(model, [tensor.to(device) for tensor in batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            draft = checkpoint.with_suffix(".tmp")
            torch.save([step + 1, model.state_dict(), optimizer.state_dict()], draft)
            draft.replace(checkpoint)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

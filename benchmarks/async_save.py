"""A plain loop that saves with torch's own `async_save`: STEPS HARDWARE."""

import sys
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import async_save

from benchmarks.large import SAVE_EVERY
from benchmarks.workloads import CLIP, LargeGPT, adamw


def main(steps: str, device: str) -> None:
    recipe = LargeGPT()
    model = recipe.model().to(device)
    optimizer = adamw(model)
    # As its manual advises, one writer keeps its copy of the state from save to save.
    # That takes pinned memory, and so a GPU.
    writer = FileSystemWriter("async-save", cache_staged_state_dict=device == "cuda")
    saving: Any = None
    for step, batch in enumerate(recipe.batches(int(steps)), 1):
        recipe.loss(model, [tensor.to(device) for tensor in batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            if saving:
                saving.result()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saving = async_save(state, storage_writer=writer, no_dist=True)
    saving.result()


if __name__ == "__main__":
    main(*sys.argv[1:])

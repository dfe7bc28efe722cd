"""Each engine as its own manual drives it, under torchrun: ENGINE RECIPE STEPS HARDWARE [FOLDER].

All use the fused AdamW that the launcher does, so a difference is the launcher's own work.
With FOLDER, the run loads the checkpoint there if it exists, and ends by saving one.
"""

import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.peers import log
from benchmarks.workloads import CLIP, LR, WORKLOADS
from launcher.distributed.rendezvous import without_preemption


class Engine(ABC):
    model: Any
    optimizer: Any
    shares_batches = False

    @abstractmethod
    def __init__(self, model: Any, device: torch.device) -> None: ...

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


class DDP(Engine):
    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = nn.parallel.DistributedDataParallel(
            model.to(device), gradient_as_bucket_view=True
        )
        self.optimizer = adamw(model)

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "state.pt")

    def load(self, folder: Path) -> None:
        weights, state = torch.load(folder / "state.pt", map_location="cpu")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


class FSDP(Engine):
    def __init__(self, model: Any, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in [*getattr(model, "blocks", []), model]:
            fully_shard(unit, mesh=mesh)
        self.model, self.optimizer = model, adamw(model)

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model_state_dict": weights, "optim_state_dict": state}

    def save(self, folder: Path) -> None:
        from torch.distributed.checkpoint.state_dict_saver import save

        save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        from torch.distributed.checkpoint.state_dict import set_state_dict
        from torch.distributed.checkpoint.state_dict_loader import load

        load(state := self._state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, **state)


class TensorParallel(FSDP):
    """Both ranks split each block. Its fused layer is cut in two, which costs the same."""

    shares_batches = True

    def __init__(self, model: Any, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        ranks = dist.get_world_size()
        mesh = init_device_mesh(device.type, (1, ranks), mesh_dim_names=("data", "tensor"))
        for block in model.blocks:
            plan = {
                **{name: parallel.ColwiseParallel() for name in ("query_key_value", "mlp_in")},
                **{name: parallel.RowwiseParallel() for name in ("attention_out", "mlp_out")},
            }
            parallel.parallelize_module(block, mesh["tensor"], plan)
            block.heads //= ranks
        for unit in [*model.blocks, model]:
            fully_shard(unit, mesh=mesh["data"])
        # Neither the optimizer nor the norm can mix meshes.
        self.groups = [[p for p in model.parameters() if p.device_mesh.ndim == n] for n in (1, 2)]
        groups = [{"params": group} for group in self.groups]
        self.model, self.optimizer = model, torch.optim.AdamW(groups, LR, fused=True)

    def step(self, loss: Tensor) -> None:
        loss.backward()
        norms: Any = [nn.utils.get_total_norm([p.grad for p in group]) for group in self.groups]
        norm = torch.hypot(*(each.full_tensor() for each in norms))
        for group in self.groups:
            nn.utils.clip_grads_with_norm_(group, CLIP, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DeepSpeed(Engine):
    def __init__(self, model: Any, device: torch.device) -> None:
        import deepspeed

        from launcher.strategies.deepspeed.internals import use_device

        use_device(device)
        size = sum(parameter.numel() for parameter in model.parameters())
        config = {
            "train_micro_batch_size_per_gpu": 1,  # it only counts with this
            "gradient_clipping": CLIP,
            # Its default bucket of 500 M elements would be an easy thing to beat.
            "zero_optimization": {"stage": 2, "reduce_bucket_size": min(size, 5 * 10**7)},
        }
        self.model, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(folder, "last")

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(folder, "last")


class ColossalAI(Engine):
    def __init__(self, model: Any, device: torch.device) -> None:
        from launcher.strategies.colossalai.internals import use_device

        use_device(device)
        from colossalai.accelerator import get_accelerator
        from colossalai.booster import Booster
        from colossalai.booster.plugin import LowLevelZeroPlugin

        if not (overlap := device.type == "cuda"):
            get_accelerator().synchronize = lambda: None  # its loader calls this, and it raises
        plugin = LowLevelZeroPlugin(2, "fp32", max_norm=CLIP, overlap_communication=overlap)
        self.booster = Booster(plugin=plugin)
        self.model, self.optimizer, *_ = self.booster.boost(model, adamw(model))

    def step(self, loss: Tensor) -> None:
        self.booster.backward(loss, self.optimizer)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder: Path) -> None:
        self.booster.save_model(self.model, str(folder / "model"), shard=True)
        self.booster.save_optimizer(self.optimizer, str(folder / "optimizer"), shard=True)

    def load(self, folder: Path) -> None:
        self.booster.load_model(self.model, str(folder / "model"))
        self.booster.load_optimizer(self.optimizer, str(folder / "optimizer"))


def main(name: str, workload: str, steps: str, hardware: str, checkpoint: str = "") -> None:
    device = torch.device("cpu")
    if hardware == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if hardware == "cuda" else "gloo")
    torch.manual_seed(0)
    recipe = WORKLOADS[workload]()
    kinds = {
        kind.__name__.lower(): kind for kind in (DDP, FSDP, TensorParallel, DeepSpeed, ColossalAI)
    }
    engine = kinds[name](recipe.model(), device)
    if checkpoint and Path(checkpoint).exists():
        engine.load(Path(checkpoint))
    place = () if engine.shares_batches else (dist.get_rank(), dist.get_world_size())
    batches = recipe.batches(int(steps), *place)
    for step, batch in enumerate(batches, 1):
        loss = recipe.loss(engine.model, [tensor.to(device) for tensor in batch])
        engine.step(loss)
        log(step, loss)
    if checkpoint:
        Path(checkpoint).mkdir(exist_ok=True)
        engine.save(Path(checkpoint))
    if hardware == "cuda":
        print(f"peak GPU bytes: {torch.cuda.max_memory_allocated()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with without_preemption():  # as our ranks run, so that only the launcher's own work differs
        main(*sys.argv[1:])

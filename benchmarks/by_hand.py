"""Each engine as its own manual drives it, under torchrun.

All use the fused AdamW that the launcher does, so a difference is the launcher's own work.
"""

import argparse
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.peers import log
from benchmarks.workloads import CLIP, LR, WORKLOADS, adamw
from launcher.distributed.rendezvous import without_preemption
from launcher.strategies.footprint import ModelSizes


class Options(NamedTuple):
    device: torch.device
    stage: int
    bf16: bool


class Engine(ABC):
    model: Any
    optimizer: Any
    shares_batches = False

    @abstractmethod
    def __init__(self, model: Any, options: Options) -> None: ...

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...


class DDP(Engine):
    def __init__(self, model: Any, options: Options) -> None:
        self.model = nn.parallel.DistributedDataParallel(
            model.to(options.device), gradient_as_bucket_view=True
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
    def __init__(self, model: Any, options: Options) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(options.device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(torch.bfloat16 if options.bf16 else None, torch.float32)
        for unit in [*getattr(model, "blocks", []), model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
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

    def __init__(self, model: Any, options: Options) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        ranks = dist.get_world_size()
        mesh = init_device_mesh(options.device.type, (1, ranks), mesh_dim_names=("data", "tensor"))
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
    def __init__(self, model: Any, options: Options) -> None:
        import deepspeed

        from launcher.strategies.deepspeed.buffers import fitted
        from launcher.strategies.deepspeed.internals import use_device

        use_device(options.device, host_must_wait=True)
        # Its default bucket of 500 M elements would be an easy thing to beat, so it gets our sizes.
        zero = {"stage": options.stage, "overlap_comm": options.device.type == "cuda"}
        zero["overlap_comm"] &= options.stage > 1
        config = {
            "train_micro_batch_size_per_gpu": 1,  # it only counts with this
            "gradient_clipping": CLIP,
            "bf16": {"enabled": options.bf16},
            "zero_optimization": fitted(zero, ModelSizes.of(model, getattr(model, "blocks", []))),
        }
        if options.stage == 3:
            deepspeed.zero.Init(module=model, config_dict_or_path=config)
        self.model, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step(self, loss: Tensor) -> None:
        self.model.backward(loss)
        self.model.step()

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(folder, "last")

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(folder, "last")


class ColossalAI(Engine):
    def __init__(self, model: Any, options: Options) -> None:
        from launcher.strategies.colossalai.internals import use_device

        use_device(options.device)
        from colossalai.accelerator import get_accelerator, set_accelerator
        from colossalai.booster import Booster

        if options.device.type == "cuda":
            set_accelerator("cuda")
        else:
            get_accelerator().synchronize = lambda: None  # its loader calls this, and it raises
        plugin, optimizer = self.parts(model, options)
        self.booster = Booster(plugin=plugin)
        self.model, self.optimizer, *_ = self.booster.boost(model, optimizer)

    def parts(self, model: Any, options: Options) -> tuple[Any, Any]:
        from colossalai.booster.plugin import LowLevelZeroPlugin

        precision, overlap = "bf16" if options.bf16 else "fp32", options.device.type == "cuda"
        settings = {"max_norm": CLIP, "overlap_communication": overlap}
        return LowLevelZeroPlugin(options.stage, precision, **settings), adamw(model)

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


class _TensorByTensor(torch.optim.AdamW):
    """Stands in for Gemini's compiled Adam, which reads half-precision gradients in place."""

    def step(self, div_scale: float) -> None:  # type: ignore[override]
        waiting = [(p, p.grad) for group in self.param_groups for p in group["params"]]
        self.zero_grad()
        for master, gradient in waiting:
            master.grad = gradient.float().div_(abs(div_scale))
            super().step()
            master.grad = None


class Gemini(ColossalAI):
    """Gemini with separate gradient buffers, which accumulation needs and ours always has."""

    keeps_weights = True

    def parts(self, model: Any, options: Options) -> tuple[Any, Any]:
        from colossalai.booster.plugin import GeminiPlugin
        from colossalai.zero.gemini import gemini_optimizer

        gemini_optimizer._AVAIL_OPTIM_LIST.add(_TensorByTensor)
        chunk = sum(p.numel() for p in model.parameters()) / 8 / 2**20
        plugin = GeminiPlugin(
            precision="bf16",
            max_norm=CLIP,
            min_chunk_size_m=chunk,  # its default would hold this model in one chunk
            search_range_m=chunk,
            enable_gradient_accumulation=self.keeps_weights,
            enable_async_reduce=False,
        )
        return plugin, _TensorByTensor(model.parameters(), LR, fused=True)


class GeminiInPlace(Gemini):
    """Gemini's default, in which each gradient overwrites its weight."""

    keeps_weights = False


KINDS = (DDP, FSDP, TensorParallel, DeepSpeed, ColossalAI, Gemini, GeminiInPlace)
ENGINES = {kind.__name__.lower(): kind for kind in KINDS}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("steps", type=int)
    parser.add_argument("hardware", choices=["cpu", "cuda"])
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--checkpoint", type=Path, help="loaded if it exists, and saved at the end")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    device = torch.device("cpu")
    if on_gpu := args.hardware == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    recipe = WORKLOADS[args.workload]()
    engine = ENGINES[args.engine](recipe.model(), Options(device, args.stage, args.bf16))
    if args.checkpoint and args.checkpoint.exists():
        engine.load(args.checkpoint)
    place = () if engine.shares_batches else (dist.get_rank(), dist.get_world_size())
    for step, batch in enumerate(recipe.batches(args.steps, *place), 1):
        loss = recipe.loss(engine.model, [tensor.to(device) for tensor in batch])
        engine.step(loss)
        log(step, loss)
    if args.checkpoint:
        args.checkpoint.mkdir(exist_ok=True)
        engine.save(args.checkpoint)
    if on_gpu:
        print(f"peak GPU bytes: {torch.cuda.max_memory_allocated()}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with without_preemption():  # as our ranks run, so that only the launcher's own work differs
        main(parse())

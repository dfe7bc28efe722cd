"""One device, trained the usual way in each library: NAME RECIPE STEPS PRECISION HARDWARE."""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import CLIP, LOG_EVERY, WORKLOADS, Workload, adamw


def log(step: int, loss: Tensor) -> None:
    if step % LOG_EVERY == 0:
        print(f"step {step}, loss {loss.item()}", flush=True)


def plain(recipe: Workload, steps: int, precision: str, device: str) -> None:
    model = recipe.model().to(device)
    optimizer = adamw(model)
    dtype = {"16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    scaler = torch.GradScaler(device) if precision == "16" else None
    for step, batch in enumerate(recipe.batches(steps), 1):
        with torch.autocast(device, dtype) if dtype else nullcontext():
            loss = recipe.loss(model, [tensor.to(device) for tensor in batch])
        if scaler:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def trainer(recipe: Workload, steps: int, precision: str, device: str) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = recipe.model()

        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = recipe.loss(self.model, batch)
            log(self.global_step + 1, loss)
            return loss

        def configure_optimizers(self) -> Any:
            return adamw(self)

    lightning.Trainer(
        accelerator=device,
        devices=1,
        precision=_lightning_name(precision),
        max_steps=steps,
        gradient_clip_val=CLIP,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), recipe.batches(steps))


def fabric(recipe: Workload, steps: int, precision: str, device: str) -> None:
    import lightning

    fabric = lightning.Fabric(accelerator=device, devices=1, precision=_lightning_name(precision))
    model = recipe.model()
    model, optimizer = fabric.setup(model, adamw(model))
    for step, batch in enumerate(recipe.batches(steps), 1):
        loss = recipe.loss(model, [tensor.to(fabric.device) for tensor in batch])
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def accelerate(recipe: Workload, steps: int, precision: str, device: str) -> None:
    from accelerate import Accelerator

    mixed = {"32": "no", "16": "fp16", "bf16": "bf16"}[precision]
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision=mixed)
    model = recipe.model()
    model, optimizer = accelerator.prepare(model, adamw(model))
    for step, batch in enumerate(recipe.batches(steps), 1):
        loss = recipe.loss(model, [tensor.to(device) for tensor in batch])
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        log(step, loss)


def _lightning_name(precision: str) -> str:
    return "32-true" if precision == "32" else f"{precision}-mixed"


if __name__ == "__main__":
    name, workload, steps, precision, device = sys.argv[1:]
    loops = {loop.__name__: loop for loop in (plain, trainer, fabric, accelerate)}
    loops[name](WORKLOADS[workload](), int(steps), precision, device)

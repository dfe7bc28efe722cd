"""Make a user's DeepSpeed config agree with the run, or list the conflicts and their fixes.

`DeepSpeed.reconcile` calls this in the command and on each rank. It does not import the engine.
"""

import copy
from dataclasses import replace
from typing import Any, Literal

import torch

from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.precision import Precision
from launcher.records.plan import Plan
from launcher.strategies.deepspeed.optimizer_blocks import optimizer_overrides, scheduler_overrides
from launcher.targets import convert
from launcher.values import Count, Natural, NonNegative, Positive

SAVED_AS = "deepspeed.json"

_DEFAULT_STAGE = 2
_SIZED_BY_MODEL = (
    "reduce_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)
# Settings that would change the arithmetic, each with the values that do not.
_NUMERIC_SETTINGS: dict[str, tuple[Any, ...]] = {
    "fp16.fp16_master_weights_and_grads": (False,),
    "bf16.bf16_master_weights_and_grads": (False,),
    "bf16.bf16_optimizer_states": (False,),
    "bf16.check_grad_overflow": (True,),
    "gradient_allreduce_op": ("mean", "avg"),
    "data_types.param_dtype": (),
    "data_types.buffer_dtype": (),
    "data_types.keep_in_fp32_modules": (),
    "compile.deepcompile": (False,),
    "elasticity.enabled": (False,),
    "autotuning.enabled": (False,),
    "hybrid_engine.enabled": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    "expert_parallel.enabled": (False,),
    "weight_quantization": (),
    "zero_optimization.compute_grad_norm": (True,),
    "zero_optimization.zenflow": (),
    "zero_optimization.reflow": (),
    "zero_optimization.zero_quantized_weights": (False,),
    "zero_optimization.zero_quantized_nontrainable_weights": (False,),
    "zero_optimization.zero_quantized_gradients": (False,),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_optimizer.super_offload": (False,),
}
# Settings on which the engine fails, each with the stages at which it does and its default.
_BROKEN_SETTINGS: dict[str, tuple[tuple[int, ...], Any]] = {
    "prescale_gradients": ((2, 3), False),
    "gradient_predivide_factor": ((2, 3), 1),
    "zero_optimization.legacy_stage1": ((1, 2, 3), False),
    "zero_optimization.stage3_module_granularity_threshold": ((3,), 0),
}


def stage_of(config: dict[str, Any]) -> int:
    return int(config["zero_optimization"]["stage"])


def reconcile(
    source: str,
    config: dict[str, Any],
    plan: Plan,
    precision: Precision,
    stage: int | None,
    offload: bool | None,
) -> Plan:
    """Fill `config` in from the run. Returns the plan with that config and its loss scaling.

    Every conflict is reported at once, with one line of fixes.
    """
    reconciler = _Reconciler(source, config, plan)
    reconciler.zero(stage, offload)
    reconciler.batch()
    reconciler.precision(precision)
    reconciler.clipping()
    reconciler.blocks()
    reconciler.numerics()
    if reconciler.conflicts:
        conflicts, overrides = reconciler.conflicts, reconciler.overrides
        fixes = [f"Add these overrides: {' '.join(overrides)}"] if overrides else []
        lines = [f"{source} does not agree with this run:", *(f"- {c}" for c in conflicts)]
        raise Unsupported("\n".join([*lines, *fixes]))
    if config.get("zero_allow_untested_optimizer") is False:
        notice(
            f"{source}: zero_allow_untested_optimizer is false, and is overridden: "
            "ZeRO steps the run's own torch optimizer."
        )
    config["zero_allow_untested_optimizer"] = True
    # The job must not depend on a file that may be edited while it waits in the queue.
    plan = plan.with_values({"strategy.config": config, "precision": reconciler.precision_node})
    return replace(plan, files={**plan.files, SAVED_AS: config})


class _Reconciler:
    """Goes through a config topic by topic, collecting conflicts and their fixes."""

    def __init__(self, source: str, config: dict[str, Any], plan: Plan) -> None:
        self.source = source
        self.config = config
        self.plan = plan
        self.precision_node = copy.deepcopy(dict(plan.settings.precision.node))
        self.conflicts: list[str] = []
        self.overrides: list[str] = []

    def get(self, path: str, kind: Any = Any) -> Any:
        """The value at a dotted path; None where it is absent or "auto"."""
        value: Any = self.config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is None or value == "auto":
            return None
        return convert(f"{self.source}: {path}", value, kind)

    def conflict(self, text: str, *overrides: str) -> None:
        self.conflicts.append(text)
        self.overrides.extend(overrides)

    def differs(self, path: str, theirs: Any, key: str, ours: Any, wanted: Any = ...) -> None:
        """Record that the file's `path` contradicts the run's `key`, with the fixing override."""
        ours, wanted = _as_override(ours), _as_override(theirs if wanted is ... else wanted)
        self.conflict(f"{path} is {theirs}, but the run has {key}={ours}", f"{key}={wanted}")

    def zero(self, stage: int | None, offload: bool | None) -> None:
        given = self.get("zero_optimization.stage", Natural)
        if given is not None and given > 3:
            raise Refusal(f"{self.source}: zero_optimization.stage must be 0 to 3; got {given}.")
        if None not in (given, stage) and given != stage:
            self.differs("zero_optimization.stage", given, "strategy.stage", stage)
        # To DeepSpeed, a config that does not mention ZeRO means stage 0.
        default = 0 if self.config and "zero_optimization" not in self.config else _DEFAULT_STAGE
        zero = self.config.setdefault("zero_optimization", {})
        stage = zero["stage"] = next(s for s in (given, stage, default) if s is not None)
        for key in [k for k, value in zero.items() if value == "auto" and k not in _SIZED_BY_MODEL]:
            del zero[key]

        for key in ("offload_optimizer", "offload_param"):
            path = f"zero_optimization.{key}.device"
            device = self.get(path, Literal["none", "cpu", "nvme"])
            if device == "nvme":
                self.conflict(
                    f'{path} is "{device}", which needs a compiler and cannot be checkpointed: '
                    'change it to "cpu" in the file'
                )
            elif device == "cpu" and offload is False:
                self.differs(path, device, "strategy.offload", offload, True)
            elif device == "none" and offload and key == "offload_optimizer":
                self.differs(path, device, "strategy.offload", offload, False)
            elif device is None and offload and (key == "offload_optimizer" or stage == 3):
                zero.setdefault(key, {})["device"] = "cpu"
            elif device is None:
                zero.pop(key, None)
        if stage == 0 and self.get("zero_optimization.offload_optimizer.device") == "cpu":
            raise Unsupported(
                "DeepSpeed cannot offload at stage 0, which has no ZeRO optimizer.\n"
                "Use stage 1 or higher, or strategy.offload=false."
            )

    def batch(self) -> None:
        train, ranks = self.plan.train, self.plan.world_size
        ours = {
            "train_batch_size": train.batch_size,
            "train_micro_batch_size_per_gpu": train.largest_micro_batch(ranks),
            "gradient_accumulation_steps": train.micro_batches(ranks),
        }
        theirs = {key: self.get(key, Count) for key in ours}
        total, micro, accumulation = theirs.values()
        self.config.update(ours)
        different = [key for key in ours if theirs[key] not in (None, ours[key])]
        if not different:
            return
        if total is None:
            total = micro * accumulation * ranks if micro and accumulation else train.batch_size
            total = max(total, (micro or 1) * (accumulation or 1) * ranks)
            if accumulation and not micro:
                total = -(-total // (accumulation * ranks)) * accumulation * ranks
        micro = micro or (-(-total // (accumulation * ranks)) if accumulation else None)
        if micro and (
            micro * ranks > total + ranks - 1
            or accumulation not in (None, -(-total // (micro * ranks)))
        ):
            self.conflict(
                f"its batch keys do not multiply out over {ranks} rank(s): in the file, set "
                'gradient_accumulation_steps and train_micro_batch_size_per_gpu to "auto"'
            )
            return
        for key in different:
            self.conflict(f"{key} is {theirs[key]}, but the run has {ours[key]}")
        self.overrides.append(f"train.batch_size={total}")
        if micro:
            self.overrides.append(f"train.micro_batch_size={micro}")

    def precision(self, precision: Precision) -> None:
        ours = {torch.float16: "16", torch.bfloat16: "bf16"}.get(precision.compute_dtype, "32")
        blocks = {"fp16": "16", "bf16": "bf16", "amp": "16"}
        autocast = str(self.get("torch_autocast.dtype") or "")
        blocks["torch_autocast"] = (
            ("bf16" if "bf" in autocast else "16") if autocast else ours.replace("32", "bf16")
        )
        enabled = {block: self.get(f"{block}.enabled", bool) for block in blocks}
        on = {blocks[block]: block for block in blocks if enabled[block]}
        native = {"16": "fp16", "bf16": "bf16"}.get(ours)
        if len(on) > 1:
            self.conflict(f"{' and '.join(on.values())} are both enabled: keep one in the file")
        elif on and ours not in on:
            ((wanted, block),) = on.items()
            self.differs(f"{block}.enabled", "true", "precision", precision.name, wanted)
        elif not on and native and enabled[native] is False:
            self.differs(f"{native}.enabled", "false", "precision", precision.name, "32")
        elif ours == "16":
            self.loss_scale()
        # The launcher runs autocast itself, and DeepSpeed rejects any amp block.
        self.config.pop("amp", None)
        self.config.pop("torch_autocast", None)
        for block in ("fp16", "bf16"):
            self.config.setdefault(block, {})["enabled"] = block == native

    def loss_scale(self) -> None:
        settings = self.precision_node
        static = self.get("fp16.loss_scale", NonNegative)
        power = self.get("fp16.initial_scale_power", Natural)
        start = "fp16.loss_scale" if static else "fp16.initial_scale_power"
        for path, key, value in (
            (start, "initial_scale", static or (None if power is None else 2 ** min(power, 127))),
            (
                "fp16.loss_scale_window",
                "growth_interval",
                self.get("fp16.loss_scale_window", Count),
            ),
            ("fp16.min_loss_scale", "scaler.min_scale", self.get("fp16.min_loss_scale", Positive)),
            ("fp16.hysteresis", "scaler.hysteresis", self.get("fp16.hysteresis", Count)),
            ("fp16.loss_scale", "scaler.dynamic", False if static else None),
        ):
            node = settings["scaler"] if "." in key else settings
            name = key.rpartition(".")[2]
            if value is None:
                continue
            if node.get(name) in (None, value):
                node[name] = value
            else:
                self.differs(path, self.get(path), f"precision.{key}", node[name], value)
        for key in ("auto_cast", "consecutive_hysteresis"):
            if self.get(f"fp16.{key}", bool):
                notice(f"DeepSpeed's fp16.{key} has no effect here.")

    def clipping(self) -> None:
        theirs, ours = self.get("gradient_clipping", NonNegative), self.plan.train.clip_norm
        if theirs is not None and theirs != (ours or 0):
            self.differs("gradient_clipping", theirs, "train.clip_norm", ours, theirs or None)
        self.config["gradient_clipping"] = ours or 0

    def blocks(self) -> None:
        """Compare the optimizer and scheduler blocks with the run's own, and then remove them."""
        for name, compare in (
            ("optimizer", optimizer_overrides),
            ("scheduler", scheduler_overrides),
        ):
            if (block := self.config.get(name)) is None:
                continue
            difference, overrides = compare(self.config, self.plan)
            if difference:
                fresh = [override for override in overrides if override not in self.overrides]
                self.conflict(f"its {name} ({block.get('type')}) {difference}", *fresh)
            else:
                notice(
                    f"{self.source}: its {name} block is accepted, and the run's own "
                    f"{self.plan.choice(name)} is what runs."
                )
        self.config.pop("optimizer", None)
        self.config.pop("scheduler", None)

    def numerics(self) -> None:
        """Refuse settings that would change the result, or on which the engine fails."""
        for path, harmless in _NUMERIC_SETTINGS.items():
            if (value := self.get(path)) is not None and value not in harmless:
                self.conflict(f"{path} would change the training: remove it from the file")
        stage = stage_of(self.config)
        for path, (stages, default) in _BROKEN_SETTINGS.items():
            if stage in stages and self.get(path) not in (None, default):
                self.conflict(f"{path} does not work at stage {stage}: remove it from the file")
        if stage < 2 and self.get("data_types.grad_accum_dtype"):
            self.conflict("data_types.grad_accum_dtype needs stage 2 or 3: remove it from the file")
        for path in ("communication_data_type", "data_types.grad_accum_dtype"):
            if (dtype := self.get(path)) not in (None, "fp32"):
                notice(f"DeepSpeed's {path} rounds the gradients to {dtype}.")


def _as_override(value: Any) -> str:
    """A value as it is written on the command line."""
    return "null" if value is None else str(value).lower()

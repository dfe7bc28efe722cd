"""Every key of the config, declared once, with its type and its default.

Hydra's base config, the checks of a user's values and the typed view in a plan all come from here.
"""

import math
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from typing import Any, Literal

from launcher.base.errors import Refusal, suggest
from launcher.records.direction import direction_of
from launcher.targets import Target, convert
from launcher.values import Count, Fraction, Natural, NonNegative, Positive

_hints = cache(typing.get_type_hints)

Config = dict[str, Any]
Lines = list[str] | str | None

PRECISION_ALIASES = {
    "32-true": "32",
    "fp32": "32",
    "16-mixed": "16",
    "fp16": "16",
    "bf16-mixed": "bf16",
}


@dataclass(frozen=True)
class TrainSettings:
    """The `train.*` keys."""

    steps: Count | None = 300
    epochs: Count | None = None
    batch_size: Count = 32
    micro_batch_size: Count | Literal["auto"] | None = None
    shuffle: bool = True
    drop_last: bool = False
    clip_norm: Positive | None = 1.0
    clip_value: Positive | None = None
    max_skipped: Count = 20
    sync_batch_norm: bool = True
    exact_means: bool = True
    allow_split_dependence: bool = False
    log_every: Count = 10
    log_norms: bool = False
    eval_every: Count | Literal["epoch"] | None = None
    monitor: str = "eval_loss"
    monitor_mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    ema: Fraction | None = None
    ema_start: Natural = 0
    ema_buffers: bool = False
    ema_only: bool = False
    workers: Natural = 0
    compile: bool = False
    activation_checkpointing: bool | Count | Literal["selective"] = False
    gather_for_rollout: bool | Literal["auto"] = "auto"
    timeout: Positive | None = 1800
    profile: list[Count] | Count | None = None

    @property
    def direction(self) -> Literal["min", "max"]:
        """Whether a lower or a higher value of the monitored metric is better."""
        return self.monitor_mode or direction_of(self.monitor)

    def cost(self, metrics: Mapping[str, Any]) -> float:
        """The monitored metric in a form in which lower is better. Without a value, it is inf."""
        value = metrics.get(self.monitor)
        if value is None or not math.isfinite(value):
            return math.inf
        return float(value if self.direction == "min" else -value)

    def evaluates_at(self, step: int) -> bool:
        """Whether `eval_every` is a number of steps, and asks for an evaluation after this one."""
        return isinstance(self.eval_every, int) and step % self.eval_every == 0

    def logs_at(self, step: int, last_step: int) -> bool:
        """Whether a step gets a row of metrics, whatever happens in it."""
        return step % self.log_every == 0 or step in (1, last_step)

    @property
    def profiled_steps(self) -> range:
        ends = [self.profile] if isinstance(self.profile, int) else self.profile
        return range(ends[0], ends[-1] + 1) if ends else range(0)

    @property
    def finds_micro_batch(self) -> bool:
        return self.micro_batch_size == "auto"

    @property
    def fixed_micro_batch(self) -> int | None:
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    def largest_micro_batch(self, ranks: int) -> int:
        share = -(-self.batch_size // ranks)
        return min(share, self.fixed_micro_batch or share)

    def micro_batches(self, ranks: int) -> int:
        """How many micro-batches a rank runs in a full step. With `auto`, it is the first try's."""
        return -(-self.batch_size // (self.largest_micro_batch(ranks) * ranks))

    def may_accumulate(self, ranks: int) -> bool:
        """Whether a rank may ever have several micro-batches in one step."""
        return self.finds_micro_batch or self.micro_batches(ranks) > 1


@dataclass(frozen=True)
class CheckpointSettings:
    """The `checkpoint.*` keys."""

    every: Count | None = None
    every_minutes: Positive | Literal["auto"] | None = "auto"
    keep: Count = 2
    keep_best: bool | Count = True
    keep_every: Count | Literal["epoch"] | None = None
    load: str | None = None
    new_data: bool = False
    init_from: str | None = None
    strip_prefix: str | None = None
    add_prefix: str | None = None
    check_data: bool = True
    export: Literal["last", "best"] = "last"
    strict: bool = True
    background: bool | None = None

    def saves_at(self, step: int) -> bool:
        return (self.every is not None and step % self.every == 0) or self.is_milestone(step)

    def is_milestone(self, step: int) -> bool:
        """Whether `keep_every` is a number of steps, and keeps this one's checkpoint for good."""
        return isinstance(self.keep_every, int) and step > 0 and step % self.keep_every == 0


LOADING_KEYS = ("load", "new_data", "init_from", "strip_prefix", "add_prefix")
"""The `checkpoint.*` keys that say what a run starts from, which no other run takes over."""


def without_origin() -> Config:
    """The defaults of the `LOADING_KEYS`."""
    return {key: getattr(CheckpointSettings, key) for key in LOADING_KEYS}


# The fields of a `Target` exist in every option of its group, so that sweeps compose. Null leaves
# the choice to the plugin.


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Target):
    """The chosen precision, and the `precision.*` keys that all share."""

    initial_scale: Positive | None = None
    growth_interval: Count | None = None
    scaler: Any = field(default_factory=lambda: {"_target_": None})
    cast_inputs: bool | None = None
    half_init: bool | None = None


@dataclass(frozen=True, kw_only=True)
class StrategySettings(Target):
    """The chosen strategy, and the `strategy.*` keys that all share."""

    stage: Natural | None = None
    offload: bool | None = None
    config: str | dict[str, Any] | None = None
    tensor_parallel: Count | None = None
    tensor_plan: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class HardwareSettings(Target):
    """The chosen hardware, and the `hardware.*` keys that all share."""

    read_by_launcher = ("min_nodes",)

    devices: Count | None = 1
    nodes: Count | None = 1
    min_nodes: Count | None = None
    threads: Count | None = None
    tf32: bool | None = None
    cudnn_attention: bool | None = None
    fast_kernels: bool | None = None
    peak_tflops: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Target):
    """The chosen optimizer, and the `optimizer.*` keys that all share."""

    read_by_launcher = ("elementwise",)

    lr: NonNegative | None = 1e-3
    elementwise: bool | None = None


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(Target):
    """The chosen scheduler, and the `scheduler.*` key that all share."""

    warmup_steps: Natural | None = None


@dataclass(frozen=True, kw_only=True)
class SbatchOptions:
    """The `cluster.*` keys that sbatch gets as they are."""

    time: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    reservation: str | None = None
    exclude: str | None = None
    nodelist: str | None = None
    exclusive: bool | str | None = None
    job_name: str | None = None
    comment: str | None = None
    mail_type: str | None = None
    mail_user: str | None = None
    mem: str | None = None
    mem_per_cpu: str | None = None
    mem_per_gpu: str | None = None


@dataclass(frozen=True, kw_only=True)
class SlurmSettings(SbatchOptions):
    """All the `cluster.*` keys that describe a SLURM job."""

    cpus_per_task: Count | None = None
    gpu_type: str | None = None
    array_throttle: Count | None = None
    signal_seconds: Count | None = None
    max_requeues: Natural | None = None
    setup: Lines = None
    srun_args: Lines = None
    container: Lines = None
    python: str | None = None
    extra: dict[str, Any] | None = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Target, SlurmSettings):
    """The chosen cluster, and the `cluster.*` keys that all share."""

    read_by_launcher = ("max_restarts", "after", "pack")

    wait: bool | None = None
    parallel: Count | None = None
    pack: Count | None = None
    max_restarts: Natural | None = None
    after: str | None = None


@dataclass(frozen=True)
class Settings:
    """The typed, read-only view of the whole config, which code gets as `plan.settings`."""

    seed: Natural = 0
    dry_run: bool = False
    skip_unsupported: bool = False
    debug: bool = False
    train: TrainSettings = field(default_factory=TrainSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    recipe: Target = field(default_factory=Target)
    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    strategy: StrategySettings = field(default_factory=StrategySettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    logger: Target = field(default_factory=Target)
    callbacks: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config) -> "Settings":
        """Wrap a config that has already been through `validated`."""
        values = {}
        for name, kind in declared(cls).items():
            node = values[name] = config[name]
            if name in SECTIONS:
                own = {"key": name, "node": node} if name in PLUGIN_GROUPS else {}
                values[name] = kind(**{k: node[k] for k in declared(kind) if k in node}, **own)
        return cls(**values)

    def optimizer_for(self, name: str) -> OptimizerSettings:
        """Return a phase's or group's optimizer. Without `_target_`, it extends `optimizer`."""
        if (entry := self.optimizers.get(name)) is None:
            return self.optimizer
        base = {"lr": self.optimizer.lr} if "_target_" in entry else self.optimizer.node
        node = {**base, **entry}
        shared = {key: node.get(key) for key in declared(OptimizerSettings)}
        return OptimizerSettings(key=f"optimizers.{name}", node=node, **shared)

    def callback_targets(self) -> dict[str, Target]:
        """Return the callbacks by name, in the config's order. A null entry is turned off."""
        nodes = self.callbacks.items()
        return {n: Target(key=f"callbacks.{n}", node=node) for n, node in nodes if node is not None}

    def targets(self) -> list[Target]:
        return [getattr(self, group) for group in PLUGIN_GROUPS]


def declared(section: Any) -> dict[str, Any]:
    """The keys of a section, each with its annotation."""
    hints = _hints(section, include_extras=True)
    return {key: hints[key] for key in hints if key not in Target.__annotations__}


SECTIONS: dict[str, Any] = {
    key: kind for key, kind in declared(Settings).items() if is_dataclass(kind)
}
PLUGIN_GROUPS = tuple(name for name, kind in SECTIONS.items() if issubclass(kind, Target))


def annotation_of(key: str) -> Any:
    """The declared type of a dotted key, or None if it is not declared here."""
    section, _, name = key.rpartition(".")
    kind = SECTIONS.get(section) if section else Settings
    return declared(kind).get(name) if kind else None


def default_config() -> Config:
    """Every declared key with its default."""
    config = asdict(Settings())
    return config | {
        name: {k: config[name][k] for k in declared(SECTIONS[name])} for name in SECTIONS
    }


def with_defaults(config: Mapping[str, Any]) -> Config:
    """A copy of `config` that has every declared key. A group's absent keys become null."""
    result = {**_DEFAULTS, **config}
    for name, kind in SECTIONS.items():
        absent = dict.fromkeys(declared(kind)) if name in PLUGIN_GROUPS else _DEFAULTS[name]
        if isinstance(node := config.get(name, {}), dict):
            result[name] = {**absent, **node}
    return result


_DEFAULTS = default_config()


def validated(config: Mapping[str, Any]) -> Config:
    """A copy of `config` with all declared keys, each in its declared type."""
    result = with_defaults(config)
    for name, kind in declared(Settings).items():
        node = result[name] = convert(name, result[name], dict if name in SECTIONS else kind)
        if name not in SECTIONS:
            continue
        keys = declared(kind)
        for key, value in node.items():
            if key in keys:
                node[key] = convert(f"{name}.{key}", value, keys[key])
            elif name not in PLUGIN_GROUPS:
                raise unknown_key(key, keys, f"{name}.")

    _check_together(Settings.of(result))
    return result


def _check_together(settings: Settings) -> None:
    train, checkpoint = settings.train, settings.checkpoint
    if train.steps is None and train.epochs is None:
        raise Refusal("train.steps and train.epochs are both null.\nSet one of them.")
    if checkpoint.load and checkpoint.init_from:
        raise Refusal(
            "checkpoint.load and checkpoint.init_from are both set.\n"
            "Keep load to continue that run, or init_from to take only its weights."
        )
    if checkpoint.new_data and not checkpoint.load:
        raise Refusal(
            "checkpoint.new_data continues a run on other data.\nName it with checkpoint.load=DIR."
        )
    if (checkpoint.strip_prefix or checkpoint.add_prefix) and not checkpoint.init_from:
        raise Refusal(
            "checkpoint.strip_prefix and add_prefix rename the weights that a run starts from.\n"
            "Name those with checkpoint.init_from=PATH."
        )
    if train.ema is None and (train.ema_start or train.ema_buffers or train.ema_only):
        raise Refusal(
            "train.ema_start, ema_buffers and ema_only describe the average of train.ema.\n"
            "Give its decay, as in train.ema=0.999, or leave them out."
        )
    if (fewest := settings.hardware.min_nodes or 1) > (nodes := settings.hardware.nodes or 1):
        raise Refusal(
            f"hardware.min_nodes={fewest} is more than hardware.nodes={nodes}.\n"
            "Raise hardware.nodes to the most that it may take, or use hardware.min_nodes=null."
        )
    if not train.monitor.startswith("eval_"):
        raise Refusal(
            f"train.monitor={train.monitor} is no metric of an evaluation.\n"
            f"Use train.monitor=eval_{train.monitor}, if the recipe's loss() or score() gives that."
        )
    if train.monitor_mode is None:
        direction_of(train.monitor)
    if train.patience and not train.eval_every:
        raise Refusal("train.patience counts evaluations.\nSet train.eval_every too.")
    if isinstance(train.profile, list) and not (len(train.profile) <= 2 and train.profiled_steps):
        raise Refusal(
            f"train.profile={train.profile} is not a stretch of steps.\n"
            "Give the first and the last, as in train.profile=[10,12]."
        )
    if checkpoint.export == "best" and not checkpoint.keep_best:
        raise Refusal(
            "checkpoint.export=best needs the best checkpoint.\nUse checkpoint.keep_best=true."
        )


def unknown_key(key: str, known: Mapping[str, Any], prefix: str = "") -> Refusal:
    return Refusal(f"{prefix}{key} is not a key of the config.\n{suggest(key, known, prefix)}")

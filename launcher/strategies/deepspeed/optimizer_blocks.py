"""Compare a DeepSpeed config's optimizer and scheduler blocks with the run's, for reconcile.py.

Each public function returns how the block differs (an empty string if it agrees or is all "auto"),
and the overrides under which the run does what the block says.
"""

import json
from collections.abc import Mapping
from typing import Any

from launcher.records.plan import Plan
from launcher.targets import locate, parameters

_NO_EQUIVALENT = "has no equivalent here: remove the block, and use {}=custom"
_SCHEDULES = {
    "WarmupLR": ("constant", "Constant"),
    "WarmupDecayLR": ("linear", "Linear"),
    "WarmupCosineLR": ("cosine", "Cosine"),
}


def optimizer_overrides(config: dict[str, Any], plan: Plan) -> tuple[str, list[str]]:
    given = _explicit_params(config["optimizer"])
    given.pop("torch_adam", None)  # it selects a kernel, and does not change the algorithm
    if not given:
        return "", []
    kind = str(config["optimizer"].get("type")).lower()
    # DeepSpeed's "Adam" decouples weight decay unless told not to, which makes it AdamW.
    decoupled = given.pop("adam_w_mode", True) or kind == "adamw"
    if given.pop("bias_correction", True) is False or kind not in ("adam", "adamw", "sgd"):
        return _NO_EQUIVALENT.format("optimizer"), []
    name = "SGD" if kind == "sgd" else "AdamW" if decoupled else "Adam"
    target = locate("optimizer", f"torch.optim.{name}")
    known = parameters(target)[0]
    if unknown := [key for key in given if key not in known]:
        return f"sets {', '.join(unknown)}, which torch.optim.{name} lacks: remove that", []
    if "weight_decay" not in config["optimizer"].get("params", {}):
        given["weight_decay"] = 0  # DeepSpeed's default, and not torch's

    ours = plan.settings.optimizer.node
    if plan.settings.optimizer.locate() is not target:
        choice = [f"optimizer={name.lower()}"]
        if name == "Adam":
            choice = ["optimizer=custom", "optimizer._target_=torch.optim.Adam"]
        return f"is not the run's {plan.settings.optimizer.path}", choice + _overrides(
            "optimizer", given, {}
        )
    current = {key: ours.get(key, known[key].default) for key in given}
    return _compare("optimizer", given, current, ours)


def scheduler_overrides(config: dict[str, Any], plan: Plan) -> tuple[str, list[str]]:
    given = _explicit_params(config["scheduler"])
    if not given:
        return "", []
    kind = config["scheduler"].get("type")
    if kind not in _SCHEDULES or given.get("warmup_min_lr") or given.get("warmup_min_ratio"):
        return _NO_EQUIVALENT.format("scheduler"), []
    option, name = _SCHEDULES[kind]
    wanted = {
        "scheduler.warmup_steps": given.get("warmup_num_steps"),
        "scheduler.warmup": given.get("warmup_type", "log"),  # DeepSpeed's default
        "scheduler.final_ratio": given.get("cos_min_ratio"),
        "optimizer.lr": given.get("warmup_max_lr"),
        "train.steps": given.get("total_num_steps"),
    }
    same_kind = plan.settings.scheduler.path.rpartition(".")[2] == name
    differences, overrides = [], []
    if not same_kind:
        differences.append(f"is not the run's {plan.choice('scheduler')}")
        overrides.append(f"scheduler={option}")
    for key, value in wanted.items():
        group, _, field = key.partition(".")
        current = plan.config[group].get(field)
        if value is not None and value != current:
            differences.append(f"means {key}={value}, but the run has {current}")
            overrides.append(f"{key}={value}")
    return "; ".join(differences), overrides


def _explicit_params(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.get("params", {}).items() if value != "auto"}


def _compare(
    group: str, given: dict[str, Any], current: dict[str, Any], node: Mapping[str, Any]
) -> tuple[str, list[str]]:
    different = {key: value for key, value in given.items() if _as_json(current[key]) != value}
    text = "; ".join(f"has {k}={v}, but the run has {current[k]}" for k, v in different.items())
    return text, _overrides(group, different, node)


def _overrides(group: str, values: dict[str, Any], node: Mapping[str, Any]) -> list[str]:
    overrides = []
    for key, value in values.items():
        add = "" if key in node or key == "lr" else "++"
        overrides.append(f"{add}{group}.{key}={json.dumps(value, separators=(',', ':'))}")
    return overrides


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value

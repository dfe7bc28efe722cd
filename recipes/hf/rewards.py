"""Call reward functions with the arguments that TRL's `GRPOTrainer` gives them."""

import asyncio
import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher import Refusal, context
from launcher.plugins import Factory, suggest

from .prompt_cache import Item


class Judged(NamedTuple):
    """The rewards of one prompt's completions."""

    total: Tensor  # for each completion; NaN where every function has given None
    metrics: dict[str, list[float]]  # each function's rewards, and what they have logged


class Rewards:
    """`recipe.rewards`. Each is a function, or a class or a function that makes one."""

    def __init__(self, given: Mapping[str, Factory], weights: Mapping[str, float]) -> None:
        if not given:
            raise Refusal(
                "recipe=hf_grpo needs a reward function.\n"
                "Add +recipe.rewards.NAME._target_=my_file.my_function."
            )
        for name in weights.keys() - given.keys():
            raise Refusal(
                f"recipe.reward_weights.{name} is not one of recipe.rewards.\n"
                + suggest(name, given, "recipe.reward_weights.")
            )
        self._given = dict(given)
        self._weights = torch.tensor([float(weights.get(name, 1.0)) for name in given])

    @cached_property
    def _functions(self) -> dict[str, Any]:
        return {name: each() if _makes_one(each) else each for name, each in self._given.items()}

    def __call__(self, item: Item, ids: list[list[int]], texts: list[str]) -> Judged:
        """Each function gets one prompt's completions together, however the batch is split."""
        count, is_chat = len(texts), isinstance(item["prompt"], list)
        metrics: dict[str, list[float]] = defaultdict(list)
        data = {name: [value] * count for name, value in item["columns"].items()} | {
            "prompts": [item["prompt"]] * count,
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in texts],
            "completion_ids": ids,
        }
        state = {"global_step": context.step - 1, "max_steps": context.total_steps}
        tools = {
            "trainer_state": SimpleNamespace(**state, epoch=context.epoch),
            "log_metric": lambda name, value: metrics[str(name)].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        columns = []
        for name, function in self._functions.items():
            values = _checked(name, _call(function, copy.deepcopy(data) | tools), count)
            metrics[f"reward/{name}"] = [value for value in values if not math.isnan(value)]
            columns.append(values)
        table = torch.tensor(columns).T
        total = (table * self._weights).nansum(1).masked_fill(table.isnan().all(1), math.nan)
        return Judged(total, dict(metrics))


def _makes_one(given: Any) -> bool:
    if inspect.isclass(getattr(given, "func", given)):
        return True
    taken = inspect.signature(given).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return not is_open and taken.keys().isdisjoint(("completions", "completion_ids"))


def _call(function: Any, arguments: dict[str, Any]) -> Any:
    taken = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        arguments = {name: value for name, value in arguments.items() if name in taken}
    result = function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _checked(name: str, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if each is None else float(each) for each in result]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or any(map(math.isinf, values)):
        raise Refusal(
            f"recipe.rewards.{name} gave {result!r:.80} for {count} completions.\n"
            "Return a list with a finite number, or None, for each."
        )
    return values

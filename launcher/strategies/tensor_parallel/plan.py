"""Resolve a model's own `tp_plan`, or `strategy.tensor_plan`, into the layers to split."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from launcher.base.errors import Refusal, Unsupported, suggest

PLAN_KEY = "strategy.tensor_plan"
GRAD_ALLREDUCE = "replicated_with_grad_allreduce"


class Style(NamedTuple):
    """How one linear layer is split."""

    kind: Literal["colwise", "rowwise"]  # by its outputs, or by its inputs
    fused: int = 1  # how many projections it fuses, such as 3 for QKV; each is split separately
    has_replicated_io: bool = False  # whether its input and its output are both unsplit


# The names are those of transformers, of its versions 5 and 4.
_STYLES = {
    "colwise": Style("colwise"),
    "rowwise": Style("rowwise"),
    "packed_colwise": Style("colwise", fused=2),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), Style("colwise", 1, True)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Style("rowwise", 1, True)),
}
# Nothing around these depends on their being split, so they are left to FSDP.
_LEFT_WHOLE = ("whole", "embedding_rowwise", "embedding_colwise")
_OTHER_STYLES = ("colwise:N", "divide", GRAD_ALLREDUCE, "whole")


@dataclass
class ParallelPlan:
    """A plan as it applies to one model. The keys are dotted names in that model."""

    layers: dict[str, tuple[nn.Linear, Style]] = field(default_factory=dict)
    """The layers to split."""
    divided: dict[str, tuple[nn.Module, str, int]] = field(default_factory=dict)
    """Attributes to divide by the group's size, such as `num_heads`: module, key and full value."""
    all_reduced: set[str] = field(default_factory=set)
    """Unsplit parameters that act on split activations, so their gradients must be summed."""


def check_styles(plan: Mapping[str, object]) -> None:
    """Raise `Refusal` for an unknown style. It needs no model, so the command can call it."""
    others = (*_OTHER_STYLES[1:], *_LEFT_WHOLE)
    for pattern, name in plan.items():
        if not isinstance(name, str) or not (_style(name) or name in others):
            raise Refusal(
                f"{PLAN_KEY} has {name} for {pattern}, which is no style.\n"
                + suggest(name, [*_STYLES, *_OTHER_STYLES])
            )


def resolve_plan(
    model: nn.Module, blocks: Sequence[nn.Module], given: Mapping[str, str] | None, ranks: int
) -> ParallelPlan:
    """Resolve `given`, or else the model's own plan. Raises if it does not suit `ranks` ranks."""
    resolver = _PlanResolver(model, ranks)
    if given:
        for pattern, name in given.items():
            if not (matches := resolver.matches(pattern, name)):
                raise Refusal(
                    f"{PLAN_KEY} has {pattern}, which matches nothing in the model.\n"
                    + suggest(pattern, resolver.patterns())
                )
            for path in matches:
                resolver.add(path, name)
    else:
        inside = {module for block in blocks for module in block.modules()}
        for pattern, name in _builtin_plan(model).items():
            for path in resolver.matches(pattern, name):
                # An output layer is often tied to the embedding, and gathers its result anyway.
                style = _style(name)
                if not (style and style.has_replicated_io) or model.get_submodule(path) in inside:
                    resolver.add(path, name)
    if not resolver.plan.layers:
        raise Unsupported(
            f"strategy.tensor_parallel has no layer of {type(model).__name__} to split.\nSay which "
            f"with {PLAN_KEY}, as in {{blocks.*.up:colwise,blocks.*.down:rowwise}}."
        )
    return resolver.plan


def _style(name: str) -> Style | None:
    fused = re.fullmatch(r"colwise:([1-9]\d*)", name)
    return Style("colwise", int(fused[1])) if fused else _STYLES.get(name)


def _builtin_plan(module: nn.Module) -> dict[str, str]:
    """The outermost plans. A wrapper that passes attributes on, as PEFT's does, has none."""
    for attribute in ("tp_plan", "_tp_plan"):
        if inspect.getattr_static(module, attribute, None) and (plan := getattr(module, attribute)):
            return dict(plan)
    children = module.named_children()
    return {
        f"{n}.{key}": style for n, child in children for key, style in _builtin_plan(child).items()
    }


class _PlanResolver:
    """Builds a `ParallelPlan` from a plan's entries."""

    def __init__(self, model: nn.Module, ranks: int) -> None:
        self.plan = ParallelPlan()
        self._modules, self._ranks = dict(model.named_modules()), ranks
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        held = (p for module in self._modules.values() for p in module.parameters(recurse=False))
        self._owner_counts = Counter(map(id, held))

    def patterns(self) -> list[str]:
        linear = (name for name, m in self._modules.items() if isinstance(m, nn.Linear))
        return list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in linear))

    def matches(self, pattern: str, style: str) -> list[str]:
        """The dotted names that match. A `*` matches any characters except a dot."""
        expression = re.compile(re.escape(pattern).replace(r"\*", "[^.]*"))
        paths = list(self._modules)
        if style == "divide":
            paths = [f"{n}.{key}".lstrip(".") for n, m in self._modules.items() for key in vars(m)]
        elif style == GRAD_ALLREDUCE:
            paths += self._names.values()
        return list(filter(expression.fullmatch, paths))

    def add(self, path: str, name: str) -> None:
        if name == "divide":
            owner, _, key = path.rpartition(".")
            count = getattr(self._modules[owner], key)
            self._check_divisible(f"{path} is {count}", count, self._ranks)
            self.plan.divided[path] = (self._modules[owner], key, count)
        elif name == GRAD_ALLREDUCE:
            inner = self._modules[path].parameters() if path in self._modules else None
            names = {path} if inner is None else {self._names[id(p)] for p in inner}
            self.plan.all_reduced |= names
        elif style := _style(name):
            for inner_path in self._linear_layers(path, style):
                self._add_layer(inner_path, style)
        elif name not in _LEFT_WHOLE:
            raise Unsupported(
                f"the model's own plan splits {path} in the style {name}, which the launcher lacks."
                f"\nGive {PLAN_KEY} without it, or use strategy.tensor_parallel=1."
            )

    def _linear_layers(self, path: str, style: Style) -> Iterator[str]:
        """The layer itself or, if LoRA has adapted it, those that share its split side."""
        if f"{path}.base_layer" not in self._modules:
            yield path
            return
        yield f"{path}.base_layer"
        side = f"{path}.lora_{'B' if style.kind == 'colwise' else 'A'}"
        yield from self.matches(f"{side}.*", style.kind)

    def _add_layer(self, path: str, style: Style) -> None:
        layer = self._modules[path]
        if not isinstance(layer, nn.Linear):
            raise Unsupported(
                f"{path} is a {type(layer).__name__}, and only an nn.Linear can be split.\n"
                f"Leave it out of {PLAN_KEY}."
            )
        if any(self._owner_counts[id(parameter)] > 1 for parameter in layer.parameters()):
            raise Unsupported(
                f"{path} shares its weight with another module, and splitting would untie them.\n"
                f"Leave it out of {PLAN_KEY}."
            )
        side, size = ("outputs", layer.out_features)
        if style.kind == "rowwise":
            side, size = ("inputs", layer.in_features)
        self._check_divisible(f"{path} has {size} {side}", size, self._ranks * style.fused)
        self.plan.layers[path] = (layer, style)

    def _check_divisible(self, what: str, count: object, parts: int) -> None:
        if not isinstance(count, int) or count % parts:
            raise Unsupported(
                f"{what}, which cannot be cut into {parts} equal parts.\nChange "
                f"strategy.tensor_parallel={self._ranks}, or give {PLAN_KEY} without that layer."
            )

"""The decorators for a recipe's methods: phases, frozen models, rollouts, and code after a step."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, overload

from launcher.base.errors import Refusal

Method = TypeVar("Method", bound=Callable[..., Any])
Model = TypeVar("Model")
Updates = int | Callable[[Any], int]
PHASE, AFTER_STEP = "__launcher_phase__", "__launcher_after_step__"
ROLLOUT = "__launcher_rollout__"


class Mark(NamedTuple):
    """What a decorator was given."""

    names: tuple[str, ...]  # of submodules or parameters; none stands for the whole model
    every: int = 1
    updates: Updates = 1


def phase(*names: str, every: int = 1) -> Callable[[Method], Method]:
    """Mark a method `(model, batch)` as a loss that trains the named submodules or parameters.

    Phases run in the order in which they are written, on steps `every`, `2 * every` and so on.
    Each is a whole update with its own optimizer, and sees the weights that the one before left.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise Refusal(
            '@phase takes the names of what the loss trains, as in @phase("critic").\n'
            "Name submodules or parameters of the model."
        )
    if type(every) is not int or every < 1:
        raise Refusal(f"@phase has every={every!r}.\nGive a number of steps, 1 or more.")
    return _marking(PHASE, Mark(names, every))


@overload
def after_step(method: Method, /) -> Method: ...
@overload
def after_step(*names: str) -> Callable[[Method], Method]: ...
def after_step(*names: Any) -> Any:
    """Mark a method `(model)` to run after each step that was not skipped, without gradients.

    It gets the named submodules or parameters whole, in the precision of the master weights, and
    what it writes is trained on. With no names, it gets all of them.
    """
    if len(names) == 1 and callable(names[0]):
        return _marking(AFTER_STEP, Mark(()))(names[0])
    if not all(isinstance(name, str) for name in names):
        raise Refusal('@after_step takes names, as in @after_step("critic"), or none at all.')
    return _marking(AFTER_STEP, Mark(names))


@overload
def rollout(method: Method, /) -> Method: ...
@overload
def rollout(*, updates: Updates) -> Callable[[Method], Method]: ...
def rollout(method: Any = None, /, *, updates: Updates = 1) -> Any:
    """Mark a method `(model, batch)` whose result is the batch that `weight` and `loss` get.

    It runs on each micro-batch before the step, without gradients and in evaluation mode, and may
    call the model as often as it likes. The step makes `updates` updates on its results: a number,
    or a function that takes the recipe and gives one.
    """
    if not (method is None or callable(method)):
        raise Refusal("@rollout takes its number by name, as in @rollout(updates=4).")
    decorate = _marking(ROLLOUT, Mark((), updates=updates))
    return decorate(method) if method else decorate


class Rollout(NamedTuple):
    """A recipe's `@rollout` method, with the number of a step's updates."""

    name: str
    method: Callable[[Any, Any], Any]
    updates: int


def rollout_of(recipe: Any) -> Rollout | None:
    found = marked(type(recipe), ROLLOUT)
    if len(found) > 1:
        raise Refusal(f"{' and '.join(found)} are each a @rollout.\nHave one call the other.")
    for name, mark in found.items():
        updates = mark.updates(recipe) if callable(mark.updates) else mark.updates
        if type(updates) is not int or updates < 1:
            raise Refusal(f"@rollout has updates={updates!r}.\nGive a number, 1 or more.")
        return Rollout(name, getattr(recipe, name), updates)
    return None


class frozen(Generic[Model]):
    """Mark a method that builds a second model, or gives None. It is then read as an attribute.

    The model is built once, is placed and sharded with the first, and stays in evaluation mode and
    in its dtype. It has no gradients, and is neither saved nor exported.
    """

    def __init__(self, build: Callable[[Any], Model]) -> None:
        self._build, self.__doc__ = build, build.__doc__

    def __get__(self, recipe: Any, owner: type | None = None) -> Model:
        if recipe is None:
            return self  # type: ignore[return-value]
        models = vars(recipe).setdefault(_BUILT, _BuiltModels()).models
        if self not in models:
            models[self] = self._built(recipe)
        model: Model = models[self]
        return model

    def _built(self, recipe: Any) -> Any:
        from torch import nn

        if (model := self._build(recipe)) is None:
            return None
        if not isinstance(model, nn.Module):
            raise Refusal(
                f"the @frozen method {self._build.__name__}() gave a {type(model).__name__}.\n"
                "Return an nn.Module, or None."
            )
        model.eval()
        return model.requires_grad_(False)


_BUILT = "_launcher_frozen"


class _BuiltModels:
    """Holds a recipe's frozen models where the search for the recipe's own state does not look."""

    def __init__(self) -> None:
        self.models: dict[frozen[Any], Any] = {}


def frozen_names(recipe: type) -> list[str]:
    members = {name: each for base in reversed(recipe.__mro__) for name, each in vars(base).items()}
    return [name for name, each in members.items() if isinstance(each, frozen)]


def _marking(kind: str, mark: Mark) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        setattr(method, kind, mark)
        return method

    return decorate


def marked(recipe: type, kind: str) -> dict[str, Mark]:
    """A recipe's methods that have a mark, in the order written, those of its bases first.

    A method that overrides a marked one keeps that one's place, and its mark unless it has its own.
    """
    found: dict[str, Mark] = {}
    for base in reversed(recipe.__mro__):
        for name, member in vars(base).items():
            if isinstance(mark := getattr(member, kind, None), Mark):
                found[name] = mark
            elif name in found and member is None:
                del found[name]
    return found

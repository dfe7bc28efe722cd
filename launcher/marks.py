"""The decorators that mark a recipe's methods as phases, or as code to run after each step."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from launcher.base.errors import Refusal

Method = TypeVar("Method", bound=Callable[..., Any])
PHASE, AFTER_STEP = "__launcher_phase__", "__launcher_after_step__"


class Mark(NamedTuple):
    """What a decorator was given."""

    names: tuple[str, ...]  # of submodules or parameters; none stands for the whole model
    every: int = 1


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

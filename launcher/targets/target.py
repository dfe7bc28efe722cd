"""`Target`: a config node that can be checked against its class's signature, and built."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, TypeVar

from launcher.base.errors import Refusal
from launcher.targets.introspection import locate, parameters
from launcher.targets.translation import Node, escaped, is_set, plain_arguments, translate

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Target:
    """A config node that names a class or a function, with its arguments.

    The fields that a subclass adds are the keys that every option of its group shares. The target
    gets a shared key only if the key is set and the target has a parameter of that name.
    """

    read_by_launcher: ClassVar[tuple[str, ...]] = ()  # shared keys that apply to any target

    key: str = ""  # the node's dotted path in the config
    node: Node = field(default_factory=dict)

    @classmethod
    def shared_keys(cls) -> list[str]:
        return [item.name for item in fields(cls) if item.name not in ("key", "node")]

    @property
    def path(self) -> str:
        """The `_target_`, as it is written."""
        return str(self.node.get("_target_"))

    def locate(self) -> Any:
        return locate(self.key, self.node.get("_target_"))

    def subclass_of(self, base: type[T]) -> type[T]:
        target = self.locate()
        if not (isinstance(target, type) and issubclass(target, base)):
            package = ".".join(base.__module__.split(".")[:-1])
            raise Refusal(
                f"{self.key}._target_={self.path} must be a subclass of {package}.{base.__name__}."
            )
        return target

    def unused_keys(self) -> list[str]:
        """The shared keys that are set although the target does not take them."""
        taken = {*parameters(self.locate())[0], *self.read_by_launcher}
        return [
            key for key in self.shared_keys() if key not in taken and is_set(self.node.get(key))
        ]

    def check(self, given: Collection[str] = ()) -> dict[str, Any]:
        """Refuse wrong arguments without building anything. Returns the node for Hydra."""
        taken = parameters(self.locate())[0]
        left_out = [k for k in self.shared_keys() if not (k in taken and is_set(self.node.get(k)))]
        return translate(self.key, {k: v for k, v in self.node.items() if k not in left_out}, given)

    def bind(self, given: Collection[str] = ()) -> "partial[Any]":
        """The target with its arguments built. `given` names those that the caller will add.

        The caller's arguments bypass Hydra, which would turn their lists and dicts into configs.
        """
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate

        # Text is escaped twice: Hydra resolves the node in place, and OmegaConf then resolves each
        # value again as it is read.
        node = escaped(escaped(self.check(given)))
        try:
            bound: partial[Any] = instantiate(node, _partial_=True)
        except InstantiationException as error:
            # A nested constructor's own error is the one that the user needs to see.
            cause = error.__cause__ or Refusal(f"{self.key}: {error}")
            raise cause from cause.__cause__
        return bound

    def build(self, base: type[T], **given: Any) -> T:
        """An instance of the target, which must be a subclass of `base`. `given` adds arguments."""
        kind = self.subclass_of(base)
        if (arguments := plain_arguments(self.check(given))) is not None:
            return kind(**arguments | given)  # skips Hydra, which is slow in a large sweep
        built: T = self.bind(given)(**given)
        return built

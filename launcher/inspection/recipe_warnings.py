"""Notices about a recipe that trains as it would in plain PyTorch, but may not mean to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from launcher.base.errors import Failure, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals.modules import has_running_statistics
from launcher.inspection.holders import holders_of
from launcher.inspection.state import RecipeState
from launcher.model.buffers import Buffers, BufferSnapshot
from launcher.model.graph import has_sparse_gradient, leaves
from launcher.recipe import Recipe
from launcher.strategies import Strategy

_SPLIT = "so the result depends on train.micro_batch_size and on the number of ranks"


class RecipeWarnings:
    """Looks at the recipe after a pass or an update, and gives each warning once."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        buffers: Buffers,
        state: RecipeState,
        strategy: Strategy,
    ) -> None:
        self._recipe = recipe
        self._model = model
        self._buffers = buffers
        self._strategy = strategy
        self._state = state
        self._warned: set[tuple[str, str]] = set()

    def on_graph(self, loss: Tensor) -> None:
        if has_sparse_gradient(loss):
            raise Failure(
                "an embedding lookup has sparse=True, and sparse gradients cannot be clipped or "
                "sharded.\nUse sparse=False."
            )
        known = {id(parameter) for _, parameter in self._strategy.visible_parameters()}
        foreign = [leaf for leaf in leaves(loss) if id(leaf) not in known]
        if foreign:
            wanted = set(map(id, foreign))
            late = [f"model.{n}" for n, p in self._model.named_parameters() if id(p) in wanted]
            self._warn_once(
                [*late, *holders_of(foreign, self._recipe, self._model)],
                "the loss has a gradient for {}, which is never trained or saved: it was not a "
                "parameter of what model() returned. Put it there, or freeze it.",
            )

    def on_writes(self, names: Iterable[str]) -> None:
        self._warn_once(
            names,
            "the loss writes to {}. That happens once per micro-batch, so unless "
            "repeating it changes nothing, the result depends on train.micro_batch_size and on "
            "the number of ranks.",
        )

    def on_compiled_write(self, name: str) -> None:
        self._warn_once(
            [name],
            "compiled code writes to {}. If the loss then uses the new value, torch.compile can "
            "give other gradients than plain PyTorch does. Use train.compile=false, or keep a "
            "value that no gradient trains in a buffer.",
        )

    def on_update(self, before: BufferSnapshot) -> None:
        slots = self._buffers.slots
        changed = self._buffers.changed_since(before)
        self._warn_once(
            [
                n
                for n in changed
                if slots[n].is_persistent and not has_running_statistics(slots[n].module)
            ],
            "the buffer {} changes in training. Each micro-batch updates it in turn and one rank's "
            f"value is kept, {_SPLIT}.",
        )

    def on_split_passes(self, changed: Iterable[str]) -> None:
        self._warn_once(
            changed,
            "{} changes in the loss, which runs once per micro-batch, and each rank has its own. "
            "If the training depends on it, change it in an @after_step method.",
        )

    def on_unsaved(self, paths: Iterable[str]) -> None:
        self._warn_once(
            paths,
            "warning: {} changes in training, and no checkpoint can hold it, so it starts again "
            "on a resume. If the training depends on it, keep it as numbers or tensors.",
        )

    @contextmanager
    def on_predictions(self) -> Iterator[None]:
        """Entered around the passes of an evaluation that ends in `score` on several ranks."""
        before = self._state.fingerprints()
        yield
        self._warn_once(
            self._state.changed_since(before),
            "{} changes in evaluation. Each rank has its own, which sees only that rank's samples "
            "and filler batches. Compute metrics in score(), from what predict() returns.",
        )

    def _warn_once(self, names: Iterable[str], message: str) -> None:
        if new := sorted(name for name in names if (message, name) not in self._warned):
            self._warned.update((message, name) for name in new)
            notice(message.format(some(new)))

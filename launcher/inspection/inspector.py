"""Surround each call of the recipe with checks, and keep evaluation from changing the training.

Cheap checks run on every pass. The full checks run until each phase has made two updates in this
process, and then on round-numbered steps, which is when a recipe's periodic code tends to run.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from launcher.base.attributes import Attribute
from launcher.base.errors import Failure, some
from launcher.distributed.collective_order import CollectiveMismatch, CollectiveOrderCheck
from launcher.distributed.torch_internals.autograd import gradient_hook_tables
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.distributed.torch_internals.modules import hook_tables
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.distributed.world import World
from launcher.inspection.explanations import Explanations
from launcher.inspection.late_hooks import HookTable, LateHooks
from launcher.inspection.recipe_warnings import RecipeWarnings
from launcher.inspection.state import Fingerprints, RecipeState
from launcher.inspection.uses import ParameterAccessMode, ShardedUseCheck
from launcher.inspection.views import KeptViews
from launcher.inspection.writes import BeforeWrites, WeightBackup, WriteTracker, checksum
from launcher.model.batch_norm import uses_batch_statistics
from launcher.model.buffers import Buffers, BufferSnapshot
from launcher.model.graph import zeros_for
from launcher.model.modes import modes_of, return_to
from launcher.precision.promotion import Promotion
from launcher.recipe import Recipe
from launcher.records.plan import Plan
from launcher.strategies import Strategy

T = TypeVar("T")
_FIRST_UPDATES = 2


def is_round(step: int) -> bool:
    """True of powers of two, and of 1, 2 or 5 times a power of ten: ever more rarely."""
    return step & (step - 1) == 0 or str(step).rstrip("0") in ("1", "2", "5")


class Inspector:
    """Runs one rank's checks for `ModelRunner`, and tracks what the recipe writes to the weights.

    It is made once the engine has the model.
    """

    def __init__(
        self,
        plan: Plan,
        recipe: Recipe,
        model: nn.Module,
        shapes: Mapping[str, list[int]],
        buffers: Buffers,
        strategy: Strategy,
        promotion: Promotion,
        views: KeptViews,
        synchronised: Mapping[str, nn.Module],
        frozen_blocks: Mapping[str, nn.Module],
    ) -> None:
        """`synchronised` has the BatchNorm layers whose statistics are over all ranks, and
        `frozen_blocks` the sharded blocks of the frozen models.
        """
        self.explain = Explanations(plan.choice("strategy"), strategy, shapes, synchronised.keys())
        self.state = RecipeState(recipe, model)
        self.warnings = RecipeWarnings(recipe, model, buffers, self.state, strategy)
        self.runs_full_checks = True  # whether the costly checks run on this step
        self._model, self._shapes, self._buffers = model, shapes, buffers
        self._strategy, self._promotion, self._views = strategy, promotion, views
        self._world: World = strategy.world
        self._can_check_calls = not plan.train.compile  # a compiler would trace the watching
        self._shards_weights = "weights" in strategy.capabilities.shards
        self._updates: Counter[str] = Counter()  # by phase, in this process
        self._state_before = Fingerprints()  # the current step, if it has the full checks
        self._changed: dict[str, Attribute] = {}  # by that step's passes
        self._writes = WriteTracker(strategy)
        self._written: set[str] = set()  # in training, ever
        self._checksums: dict[str, str] = {}  # of what has been written since ranks last compared
        self._backup = WeightBackup(strategy)
        self._unrecoverable: set[str] = set()  # written in an evaluation, with no backup

        names = {module: name for name, module in model.named_modules()}
        gathering = {names[module]: module for module in strategy.gathering_modules()}
        only_in_training = {id(synchronised[name]) for name in synchronised.keys() - gathering}
        self.collective_order = CollectiveOrderCheck(
            self._world,
            {**synchronised, **gathering, **frozen_blocks},
            lambda module: id(module) not in only_in_training or uses_batch_statistics(module),
        )
        if self._shards_weights:
            for module in (m for m in model.modules() if next(m.parameters(), None) is not None):
                vars(module)["__deepcopy__"] = self._refuse_copy

    def _refuse_copy(self, memo: Any) -> None:
        raise self.explain.copied()

    # Training

    @property
    def has_unsynced_changes(self) -> bool:
        """Whether this rank has seen something that all ranks must `compare`."""
        return bool(self._checksums) or self._buffers.has_unsynced_changes()

    @property
    def has_seen_writes(self) -> bool:
        """Whether a training pass has ever written to a parameter."""
        return bool(self._written)

    def forward(self, loss: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> Any:
        """Call the recipe's loss, from inside the engine's forward pass."""
        if self.runs_full_checks or self._promotion.is_needed:
            return self._training_pass(self._with_checks, loss, model, batch)
        return self._training_pass(loss, model, batch)

    def backward(self, loss: Tensor, last: bool, zeroed: Collection[str]) -> None:
        """Run the engine's backward pass, in which the recipe's hooks run.

        The parameters that are named in `zeroed` get zeros for their gradients.
        """
        if self.runs_full_checks:
            self.warnings.on_graph(loss)
            self._views.check(self.explain.who)
            if names := self._strategy.lost_hooks():
                raise self.explain.lost_hooks(names)
        if not zeroed:
            self._training_pass(self._strategy.backward, loss, last)
            return
        with ExitStack() as hooks:
            for name, tensor in self._strategy.visible_parameters():
                if name in zeroed and tensor.requires_grad and not is_dtensor(tensor):
                    hooks.enter_context(tensor.register_hook(zeros_for))
            self._training_pass(self._strategy.backward, loss, last)

    def _training_pass(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function, explain its errors, and keep what it writes to the weights."""
        self._writes.start()
        try:
            result = function(*arguments)
        except CollectiveMismatch as found:
            raise self.explain.collective_mismatch(found) from None
        except Exception as error:
            raise self.explain.explained(error, evaluating=False) from error.__cause__
        finally:
            written = self._writes.stop()
            self._written.update(written)
        if written:
            self._keep_writes(written)
        return result

    def _with_checks(self, loss: Callable[..., T], *arguments: Any) -> T:
        if not self.runs_full_checks:
            with self._promotion:
                return loss(*arguments)
        with self.collective_order.checking(propagate_errors=False), self._checking_calls():
            return loss(*arguments)

    def on_stand_ins(self, method: Callable[[], None], name: str) -> None:
        """Call a method that has stand-ins for the weights, and must write to no others."""
        self._writes.start()
        try:
            method()
        except Exception as error:
            raise self.explain.explained(error, evaluating=False) from error.__cause__
        finally:
            written = self._writes.stop()
        if written:
            raise Failure(
                f"{name}() writes to {some(sorted(written))} through a reference that the recipe "
                "has kept.\nLook the parameter up on the model that it is given."
            )

    def snapshot_recipe(self, *, everything: bool) -> Callable[[], None]:
        """The result undoes the passes' changes to the recipe's attributes, and may be reused.

        Without `everything`, it covers only the attributes that are already known to change.
        """
        restore = self.state.snapshot(everything=everything)
        if not everything:
            return restore
        hooks = LateHooks(self._hook_tables)

        def undo() -> None:
            restore()
            hooks.make_provisional()

        return undo

    def _hook_tables(self) -> Iterator[HookTable]:
        for module in self._model.modules():
            yield from hook_tables(module)
        with without_torch_function():
            tensors = [tensor for _, tensor in self._strategy.visible_parameters()]
            tables = [table for tensor in tensors for table in gradient_hook_tables(tensor)]
        yield from tables

    @contextmanager
    def leaving_no_writes(self) -> Iterator[None]:
        """For a pass that only warms the engine up, which must not count as a call of the loss."""
        self._backup.keep(self._shapes)
        try:
            yield
        finally:
            self._backup.restore()

    def around_compiled(self, function: Callable[..., T], module: nn.Module) -> Callable[..., T]:
        """Compiled code writes through `.data` unseen, so there the values are compared."""
        suspects: dict[int, Tensor] = {}

        def watched(*args: Any, **kwargs: Any) -> T:
            if torch.compiler.is_compiling() or not (self.runs_full_checks or suspects):
                return function(*args, **kwargs)
            candidates = module.parameters() if self.runs_full_checks else suspects.values()
            before = [(p, checksum(p)) for p in candidates if not self._strategy.is_at_rest(p)]
            result = function(*args, **kwargs)
            for parameter, old in before:
                if checksum(parameter) != old:
                    suspects[id(parameter)] = parameter
                    self._writes.note_write(parameter)
                    if name := self._writes.name_of(parameter):
                        self.warnings.on_compiled_write(name)
            return result

        return watched

    def make_whole(self, means: dict[str, Tensor], terms: Collection[str]) -> None:
        """Sum each of the recipe's means that it has computed from shards over those."""
        if any(is_dtensor(means[name]) for name in terms if name in means):
            raise Failure(
                "the loss has a term, such as a penalty, that reads a block's weights outside the "
                f"call of that block.\n{self.explain.whole_weights}"
            )
        for name, mean in means.items():
            if is_dtensor(mean):
                means[name] = mean.detach().full_tensor()  # type: ignore[attr-defined]

    def before_step(self, step: int, phases: Iterable[str]) -> None:
        """Decide whether a step has the full checks, given the phases that are due in it."""
        is_new = any(self._updates[phase] < _FIRST_UPDATES for phase in phases)
        self.runs_full_checks = is_new or is_round(step)
        if self.runs_full_checks:
            self.state.ignore_changes_from_reading()
            self._state_before = self.state.fingerprints()

    def is_new(self, phase: str) -> bool:
        """Whether a phase has yet to make its first update in this process."""
        return self.runs_full_checks and not self._updates[phase]

    def after_updates(
        self, updated: Collection[str], buffers: BufferSnapshot, source: int, is_split: bool
    ) -> None:
        """`buffers` is from before the step, and rank `source` has the buffers that count."""
        is_first = any(map(self.is_new, updated))  # which may fill caches
        self._updates.update(updated)
        if not self.runs_full_checks:
            return
        self.compare(source)
        self._changed = self.state.changed_since(self._state_before)
        if is_first and not self._written:
            self.state.ignore_set_up_flags(self._changed.values())
        if updated:
            self.warnings.on_update(buffers)
        if updated and is_split and not is_first:
            self.warnings.on_split_passes(self._changed)

    def after_step(self, has_hooks: bool) -> None:
        """Warn of the state that a checkpoint could not hold, long before one is needed."""
        if not self.runs_full_checks:
            return
        changed = self.state.changed_since(self._state_before) if has_hooks else self._changed
        lost = self.state.changes()[1] if changed else []
        if self._updates.total() >= _FIRST_UPDATES:
            self.warnings.on_unsaved(path for path in lost if path in changed)
        self._changed = {}

    def compare(self, source: int) -> None:
        """See that the ranks still hold one model. All ranks must call it."""
        self._buffers.catch_up(self._world.data)
        self._buffers.adopt(self._world.data, source)
        everyone, self._checksums = self._world.data.gather(self._checksums), {}
        names = {name for checksums in everyone for name in checksums}
        unequal = [name for name in names if len({sums.get(name) for sums in everyone}) > 1]
        if unequal and not self._strategy.capabilities.lets_ranks_drift:
            raise self.explain.unequal_writes(unequal)

    def _keep_writes(self, written: dict[str, Tensor]) -> None:
        if lost := self._strategy.keep_writes(written):
            raise self.explain.lost_writes(lost)
        self.warnings.on_writes(written)
        for name, tensor in written.items() if self._world.size > 1 else ():
            if not self._strategy.is_at_rest(tensor):
                self._checksums[name] = checksum(tensor)

    def _checking_calls(self) -> AbstractContextManager[Any]:
        modes = ExitStack()
        if self._can_check_calls and self._strategy.computes_on_half_weights:
            modes.enter_context(self._promotion)
        if self._can_check_calls and self._shards_weights:
            modes.enter_context(
                ShardedUseCheck(self._strategy, self._shapes, self.explain.whole_weights)
            )
        return modes

    # Evaluation

    @contextmanager
    def evaluating(self, *, is_saved: bool) -> Iterator[None]:
        """Put the model in evaluation mode, and afterwards back exactly as it was.

        `is_saved` says that the run has ended and is saved, so that nothing can harm it.
        """
        self._buffers.catch_up(self._world.data)
        modes, buffers = modes_of(self._model), self._buffers.snapshot()
        self._strategy.settle()
        self._backup.keep(self._written)
        try:
            with self._switching():
                self._model.eval()
            yield
        finally:
            self._strategy.settle()
            try:
                with self._switching():
                    return_to(self._model, modes)
            finally:
                self._backup.restore()
                self._buffers.restore(buffers)
            unrecoverable, self._unrecoverable = self._unrecoverable, set()
            if unrecoverable and not is_saved:
                raise Failure(
                    f"evaluating has written to {some(sorted(unrecoverable))}, which would change "
                    "the training.\nWrite to a copy, or evaluate only at the end with "
                    "train.eval_every=null."
                )

    def try_modes(self) -> None:
        """Go into evaluation mode and back, if that could fail."""
        acts = any(type(module).train is not nn.Module.train for module in self._model.modules())
        if acts and self._shards_weights:
            with self.evaluating(is_saved=False):
                pass

    def keep(self, names: list[str]) -> None:
        """Have these parameters put back when the evaluation ends."""
        self._backup.keep(names)

    @contextmanager
    def evaluation_pass(self, *, is_first: bool) -> Iterator[None]:
        """Entered around the recipe's `loss` or `predict`, inside the engine's forward pass."""
        with self.collective_order.checking(propagate_errors=True):
            self._writes.start(lambda name: self.keep([name]))
            try:
                with self._checking_calls() if is_first else self._promotion.if_needed():
                    yield
            except Exception as error:
                raise self.explain.explained(error, evaluating=True) from error.__cause__
            finally:
                written = self._writes.stop()
            if self._shards_weights and (lost := written and self._strategy.keep_writes(written)):
                raise self.explain.lost_writes(lost)
            self._unrecoverable |= {name for name in written if name not in self._backup}

    @contextmanager
    def local_pass(self, is_watched: bool) -> Iterator[None]:
        """The same for a pass of this rank alone, on whole weights or on stand-ins for them.

        Watching each operation is slow, so code that has had a watched pass can go without.
        """
        with ExitStack() as modes:
            if not self._shards_weights:
                if is_watched:
                    modes.enter_context(BeforeWrites(self._strategy, self.keep))
                modes.callback(self._writes.stop)
                self._writes.start(lambda name: self.keep([name]))
            if self._strategy.computes_on_half_weights:
                modes.enter_context(self._promotion if is_watched else self._promotion.if_needed())
            try:
                yield
            except Exception as error:
                raise self.explain.explained(error, evaluating=True) from error.__cause__

    @contextmanager
    def _switching(self) -> Iterator[None]:
        """`train()` and `eval()` may write to the weights, as a LoRA layer that merges does."""
        with ExitStack() as modes:
            if self._shards_weights:
                fix = f"It is used by a module's train() or eval(). {self.explain.whole_weights}"
                modes.enter_context(ShardedUseCheck(self._strategy, self._shapes, fix))
            modes.enter_context(ParameterAccessMode(self._strategy, self.keep))
            yield

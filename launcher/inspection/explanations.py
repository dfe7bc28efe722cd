"""What to tell a user whose recipe cannot run as it is under the chosen strategy."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from launcher.base.callers import users_line
from launcher.base.errors import Failure, some
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.precision.promotion import MIXED_DTYPES
from launcher.strategies import Strategy
from launcher.strategies.unused_parameters import SAME_PATH_ADVICE


@dataclass(frozen=True)
class Explanations:
    """Makes the messages. `who` is the strategy as the user chose it, such as `strategy=fsdp`."""

    who: str
    strategy: Strategy
    parameters: Iterable[str]
    synchronised: Collection[str]  # the BatchNorm layers whose statistics are over all ranks

    @property
    def whole_weights(self) -> str:
        """The way out for a recipe that needs the weights whole."""
        blocks = "leave its block out of the recipe's blocks(), or " * self.strategy.compiles_blocks
        return (
            f"{blocks}use a strategy that keeps the weights whole: ddp, colossalai, or deepspeed "
            "below stage 3."
        ).capitalize()

    @property
    def _needs_every_parameter(self) -> bool:
        return "phases" in self.strategy.capabilities.cannot

    def lost_writes(self, names: Iterable[str]) -> Failure:
        return Failure(
            f"the recipe or one of its modules writes to {some(sorted(names))}. Under {self.who} "
            "that reaches only a passing or a rounded copy of the weights.\n"
            "Use strategy=ddp, or precision=32 with colossalai or with deepspeed below stage 3. "
            "A value that no gradient trains can be a buffer instead."
        )

    def unequal_writes(self, names: Iterable[str]) -> Failure:
        return Failure(
            f"the recipe or one of its modules writes to {some(sorted(names))}, and the ranks "
            "wrote different values, so they no longer train one model.\n"
            "Write only what does not depend on the batch (an embedding's max_norm does), or use "
            "one rank."
        )

    def lost_hooks(self, names: Iterable[str]) -> Failure:
        return Failure(
            f"{some(names)} has a gradient hook that {self.who} would pass over.\n"
            "Register it in model() with Tensor.register_hook, or use strategy=ddp."
        )

    def copied(self) -> Failure:
        return Failure(
            f"the recipe copies its model{users_line()}, and under {self.who} each rank holds only "
            "a part of it.\nMake the copy in model(), as a frozen part of the model, or use "
            "strategy=ddp."
        )

    def collective_mismatch(self, found: CollectiveMismatch) -> Failure:
        def doing(call: str | None) -> str:
            if call is None:
                return "has finished its pass"
            own = [name for name in self.parameters if name.startswith(f"{call}.") or not call]
            return f"needs {some(own, 2)}" if own else f"calls {call}"

        ranks = {call: found.calls.index(call) for call in found.calls}
        what = " while ".join(
            f"rank {rank} {doing(call)}" for call, rank in list(ranks.items())[:2]
        )
        if "weights" not in self.strategy.capabilities.shards and self.synchronised:
            return Failure(
                f"the ranks call different BatchNorm layers: {what}. They take their statistics "
                "together, so all must call the same ones in the same order.\nCall each in every "
                "pass, if need be on no rows. For each rank's own statistics, add "
                "train.sync_batch_norm=false."
            )
        return Failure(
            f"the ranks call different modules: {what}. Under {self.who} they gather weights "
            "together, so all must call the same modules in the same order.\n"
            + (self.whole_weights if self._needs_every_parameter else SAME_PATH_ADVICE)
        )

    def explained(self, error: Exception, *, evaluating: bool) -> Exception:
        """An error of torch's in a user's terms, if the way of running the recipe is its cause."""
        if not isinstance(error, RuntimeError | AttributeError):
            return error
        text, where = str(error), users_line(error)
        if evaluating and re.search(r"does not require grad|doesn't require grad", text):
            return Failure(
                f"the recipe takes a gradient in evaluation{where}, which runs without them.\n"
                "Put that code inside `with torch.enable_grad():`."
            )
        if "mark a variable ready only once" in text:
            return Failure(
                "a parameter gets its gradient from a backward pass inside the backward pass, "
                f"which {self.who} cannot follow on several ranks.\n"
                "If the model checkpoints its own activations, it must pass use_reentrant=False."
            )
        if "has no attribute 'ds_status'" in text:
            return Failure(
                f"a module is called with other tensors than its own weights{where}, as "
                f"functional_call does, and {self.who} cannot tell them apart.\n"
                + self.whole_weights
            )
        if "mixed torch.Tensor and DTensor" in text:
            return Failure(
                f"a block's weights are used outside the call of that block{where}, where each "
                f"rank holds only a part of them.\n{self.whole_weights}"
            )
        if "storage that is not resizable" in text and self.strategy.capabilities.shards:
            return Failure(
                f"a NumPy array shares the memory of a weight, which {self.who} must free.\n"
                "Call .clone() before .numpy(), and write to weights with torch's own operations."
            )
        if self.strategy.computes_on_half_weights and MIXED_DTYPES.match(text):
            return Failure(
                f"fp32 meets half precision outside autocast{where}: {text.splitlines()[0]}\n"
                f"{self.who} computes on half-precision weights. Cast them there with .float(), "
                "or use precision=32, or strategy=ddp at precision=16 or bf16."
            )
        return error

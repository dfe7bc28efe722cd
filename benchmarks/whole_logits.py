"""`hf_causal_lm` with the usual loss, which holds all the logits."""

from typing import Any

from launcher.recipes.hf.logits import all_logits
from launcher.recipes.hf_causal_lm import CausalLM
from torch.nn import functional


class WholeLogits(CausalLM):  # type: ignore[misc]
    def loss(self, model: Any, batch: Any) -> Any:
        return functional.cross_entropy(all_logits(model, batch), batch["targets"].flatten())

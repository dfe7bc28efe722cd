from launcher.recipes.hf_causal_lm import CausalLM
from pinned import stop_if_asked


class Stopping(CausalLM):
    def loss(self, model, batch):
        stop_if_asked()
        return super().loss(model, batch)

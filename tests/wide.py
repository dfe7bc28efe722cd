"""Recipes whose blocks are wide enough to be split between ranks, or to compute in fp8."""

import math

import torch
from launcher.recipes.gpt import GPT
from torch import nn
from torch.nn import functional

from launcher import after_step
from tests import zoo
from tests.recipes import Line, randomise

PLAN = "{blocks.*.up:colwise,blocks.*.down:rowwise}"


class Gpt(zoo.ZooRecipe):
    def __init__(self, dropout=0.0):
        self.dropout = dropout

    def build(self):
        return randomise(GPT(zoo.VOCABULARY, 2, 2, 16, zoo.LENGTH, self.dropout))

    def weight(self, batch):
        return int(batch[1].sum())

    def loss(self, model, batch):
        tokens, mask = batch
        targets = tokens.roll(1, 1).masked_fill(mask == 0, -100)
        return {"loss": functional.cross_entropy(model(tokens).transpose(1, 2).float(), targets)}


class Clamped(Gpt):
    @after_step
    def clamp(self, model):
        # Each depends on where in the whole matrix an element is.
        model.blocks[0].query_key_value.weight[:5].mul_(0.9)
        model.blocks[1].mlp_out.weight[:, :3].mul_(0.9)


class Pretrained(zoo.Decoder):
    """A model of transformers, with the plan that it comes with."""

    def __init__(self, kind="llama", kv_heads=2, lora=False):
        self.kind, self.kv_heads, self.lora = kind, kv_heads, lora

    def build(self):
        import transformers

        sizes = {**zoo.LLAMA, "num_key_value_heads": self.kv_heads, "head_dim": 8}
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
        config = transformers.AutoConfig.for_model(
            self.kind, **sizes, **tokens, tie_word_embeddings=True
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        if not self.lora:
            return model
        import peft

        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
        for parameter in model.parameters():
            parameter.data.mul_(0.3 if parameter.requires_grad else 1)  # or training is chaotic
        return model


class Feed(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.side = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 1)
        self.between = between

    def forward(self, x):
        hidden = self.up(x)
        if self.between == "softmax":
            hidden = hidden.softmax(-1)
        elif self.between == "gate":
            hidden = hidden * self.side(x)
        elif self.between == "nothing":
            hidden = hidden + self.up(x[:0]).sum()
        self.penalty = 1e-2 * hidden.square().mean() if self.between == "penalty" else 0
        return x + self.down(hidden.tanh())


class Mlp(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first = nn.Linear(4, 16).requires_grad_(False)
        self.blocks = nn.ModuleList([Feed(between), Feed(between)])
        self.blocks[1].up.bias.requires_grad = False
        self.last = nn.Linear(16, 2)
        self.gain = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x) * (1 + self.gain)


class Wide(Line):
    """Biases, frozen, unused and scalar parameters, and no plan of its own."""

    def __init__(self, between=None, poison=None):
        super().__init__(size=23, poison=poison)
        self.between = between

    def model(self):
        model = randomise(Mlp(self.between))
        for parameter in model.parameters():
            parameter.data.mul_(0.5)
        return model

    def loss(self, model, batch):
        loss = functional.mse_loss(model(batch[0]).float(), batch[1])
        loss = loss + model.blocks[0].penalty * model.training
        is_poisoned = model.training and self.step == self.poison and 11 in batch[2]
        return {"loss": loss * math.inf if is_poisoned else loss}

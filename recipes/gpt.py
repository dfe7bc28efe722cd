"""A small decoder-only transformer, without biases, its embedding tied to its output."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

_INIT_STD = 0.02


class Block(nn.Module):
    """Causal self-attention, then an MLP, each on a normalised input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        projected = self.query_key_value(self.attention_norm(x))
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected.chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True
        )
        x = x + functional.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), dropout)
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + functional.dropout(self.mlp_out(hidden), dropout)


class GPT(nn.Module):
    """Maps tokens to the logits of the next token at each position."""

    # How strategy.tensor_parallel splits it.
    tp_plan: ClassVar = {
        "blocks.*.query_key_value": "colwise:3",
        "blocks.*.heads": "divide",
        "blocks.*.attention_out": "rowwise",
        "blocks.*.mlp_in": "colwise",
        "blocks.*.mlp_out": "rowwise",
    }

    def __init__(
        self, vocabulary: int, layers: int, heads: int, width: int, context: int, dropout: float
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # Each layer adds twice to the residual stream, whose variance should not grow.
                scale = math.sqrt(2 * layers) if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=_INIT_STD / scale)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.tokens(tokens) + self.positions(places))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits

    @torch.no_grad()
    def generate(self, prompt: list[int], length: int, temperature: float = 0.8) -> list[int]:
        tokens = list(prompt)
        for _ in range(length):
            logits = self(torch.tensor([tokens[-self.context :]]))[0, -1]
            tokens.append(int(torch.multinomial(torch.softmax(logits / temperature, -1), 1)))
        return tokens


def decay_matrices_only(model: nn.Module) -> list[dict[str, Any]]:
    """The usual parameter groups of a transformer: no weight decay on gains and biases."""
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]

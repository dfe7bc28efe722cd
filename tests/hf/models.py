"""Tiny pretrained models, with a tokenizer that behaves as Llama 2's does."""

import json
import string
from pathlib import Path

import torch
import transformers
from launcher.recipes.hf_causal_lm import CausalLM
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from launcher.weights import from_files

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
CHATS = [
    {
        "messages": [
            {"role": "user", "content": "blue? " * (1 + n % 4)},
            {"role": "assistant", "content": "blue" + "!" * (n % 7)},
        ]
        * (1 + n % 2)
    }
    for n in range(13)
]


def tokenizer():
    """It puts a space and a start token before any text, so parts tokenised alone do not add up."""
    merges = [("b", "l"), ("bl", "u"), ("blu", "e"), ("▁", "blue"), ("▁", "▁")]
    special = ["<s>", "</s>", "<unk>", "<|start|>", "<|end|>"]
    tokens = [*special, "▁", "é", *string.printable, *map("".join, merges)]
    core = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, merges, unk_token="<unk>"))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHATML
    )


def save(folder, kind="llama", lacking=0, dtype=torch.float32, **options):
    (own := tokenizer()).save_pretrained(folder)
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(own) - lacking, **{**SIZES, **special, **options}
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    write_lines(folder / "chats.jsonl", CHATS)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def examples(model, data, **options):
    """Each example's tokens and what is learnt of them."""
    recipe = CausalLM(
        str(model), data if isinstance(data, list) else str(data), held_out=0, **options
    )
    recipe.prepare()
    return [(ids.tolist(), learnt.tolist()) for ids, learnt in recipe.train_data()]


def tuning(folder, *more):
    return [
        *("recipe=hf_causal_lm", f"recipe.model='{folder}'", f"recipe.data='{folder}/chats.jsonl'"),
        *("optimizer=sgd", "optimizer.lr=0.3", "train.steps=4", "train.batch_size=6", *more),
    ]


def _resident(kind):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0])


def growth():
    """What tells by how much this process's memory has peaked above what it is now."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return lambda: _resident("VmHWM") - before


class Measured(CausalLM):
    def model(self):
        self.growth = growth()
        return super().model()

    def loss(self, model, batch):
        self.at_start = self.growth()
        return super().loss(model, batch)

    @from_files
    def export(self, model, folder):
        in_export = growth()
        super().export(model, folder)
        (folder / "peaks").write_text(json.dumps([self.at_start, in_export()]))

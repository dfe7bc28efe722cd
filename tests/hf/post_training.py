"""Data, rewards and reference runs for the tests of distillation, DPO and GRPO."""

import json

import datasets
import torch
import transformers
from launcher.recipes.hf_grpo import GRPO
from safetensors.torch import load_file

from launcher import context
from tests.hf import models
from tests.support.cells import engines

STEPS, RATE = 3, 0.05
PLAIN_SGD = ["optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "scheduler=constant"]
PLAIN_SGD += ["scheduler.warmup_steps=0", "train.shuffle=false", f"train.steps={STEPS}"]


def in_any_precision(cell):
    return any(engines(precision)(cell) for precision in ("32", "bf16", "16"))


def turn(role, content):
    return [{"role": role, "content": content}]


TEXTS = [
    {
        "prompt": "blue? " * (1 + n % 3) + "so",
        "chosen": " blue" + "!" * n,
        "rejected": " no" * (n % 4 + 1),
    }
    for n in range(12)
]
CHATS = [
    {key: turn("user" if key == "prompt" else "assistant", text) for key, text in each.items()}
    for each in TEXTS
]
PROMPTS = [{"prompt": each["prompt"], "wanted": "abc"[n % 3]} for n, each in enumerate(CHATS[:9])]


def job(recipe, model, data, *more):
    named = [f"recipe={recipe}", f"recipe.model='{model}'", f"recipe.data='{data}'"]
    return [*named, "recipe.held_out=0", "recipe.context=128", *PLAIN_SGD, *more]


def evenness(completion_ids, **others):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def letters(prompts, completions, wanted, **others):
    assert prompts[0][0]["role"] == "user"
    found = (
        sum(c > w for c in each[0]["content"]) for each, w in zip(completions, wanted, strict=True)
    )
    return [None if letter == "c" else float(n) for n, letter in zip(found, wanted, strict=True)]


class Noting(GRPO):
    """It writes down its completions, by step and by the prompt's seed."""

    def _judge(self, items, completions):
        for number, seed in enumerate(context.sample_seeds):
            own = completions[number * self.generations :][: self.generations]
            (context.folder / f"drawn-{context.step}-{seed}").write_text(json.dumps(own))
        return super()._judge(items, completions)


def drawn(run):
    return {path.name: json.loads(path.read_text()) for path in run.path.glob("drawn-*")}


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def on_trl(kind, config, folder, records, tmp_path, options, lora=None, **arguments):
    """TRL's log of each step, and its trained model. `lora` is a folder with the first adapter."""
    import peft

    settings = {
        "output_dir": tmp_path / "trl",
        "max_steps": STEPS,
        "logging_steps": 1,
        "bf16": False,
    }
    settings |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    settings |= {"use_cpu": True, "save_strategy": "no", "report_to": "none"}
    settings |= {"train_sampling_strategy": "sequential", "gradient_checkpointing": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if lora:
        model = peft.PeftModel.from_pretrained(model, lora, is_trainable=True)
    trainer = kind(
        model=model,
        args=config(**settings | options),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        **arguments,
    )
    trainer.train()
    return trainer.state.log_history[:-1], trainer.model


def written(tmp_path, records):
    return models.write_lines(tmp_path / "data.jsonl", records)

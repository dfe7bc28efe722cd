"""What the benchmarks of transformers' models share: a random Llama, and how each side is timed."""

import json
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import Bench, Command

WARM_UP = 2


class Measured(NamedTuple):
    seconds: float  # of the steps after the warm-up
    peak_memory: float


@dataclass(frozen=True)
class Scale:
    """The size of a model and of its job."""

    words: int
    width: int
    inner: int
    layers: int
    heads: int
    steps: int
    batch: int = 8
    stretch: int = 1  # a factor on the length of each text
    is_bf16: bool = False

    def vocabulary(self) -> list[str]:
        return ["<end>", *(f"w{number}" for number in range(1, self.words))]

    def save_model(self, folder: Path) -> None:
        import transformers
        from tokenizers import Tokenizer, models, pre_tokenizers

        core = Tokenizer(models.WordLevel({w: n for n, w in enumerate(self.vocabulary())}, "<end>"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        ends = {"eos_token": "<end>", "pad_token": "<end>"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, **ends).save_pretrained(folder)
        config = transformers.LlamaConfig(
            vocab_size=self.words,
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            tie_word_embeddings=True,
            eos_token_id=0,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

    def overrides(self, data: Path) -> list[str]:
        """The launcher's job, for the model that lies beside `data`."""
        return [
            *(f"recipe.model={data.parent}", f"recipe.data={data}", "recipe.held_out=0"),
            *(f"train.steps={self.steps}", "train.shuffle=false", "train.log_every=1"),
            f"precision={'bf16' if self.is_bf16 else 32}",
        ]

    def trainer_arguments(self, hardware: str) -> dict[str, Any]:
        """The same job for transformers' Trainer, or for one of TRL's."""
        return {
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch,
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "use_cpu": hardware == "cpu",
            "bf16": self.is_bf16,
            "gradient_checkpointing": False,
        }


# The models that a CPU can train would leave a GPU waiting for the host.
ON_A_GPU = Scale(49_152, 1024, 2816, 12, 16, steps=22, batch=32, stretch=2, is_bf16=True)


def write_records(path: Path, records: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_records(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


def measure_launcher(bench: Bench, batch: int, *overrides: str) -> Measured:
    usage = bench.run(bench.launcher(*overrides, f"train.batch_size={batch}"))
    run = bench.folder / re.findall(r"results: (.*)", usage.output)[-1]
    rows = read_records(run / "metrics.jsonl")
    seconds = sum(batch / row["samples_per_s"] for row in rows[WARM_UP:])
    is_on_cpu = bench.hardware == "cpu"
    return Measured(seconds, usage.peak_memory if is_on_cpu else rows[-1]["peak_memory"])


def measure_trainer(bench: Bench, command: Command) -> Measured:
    """The command calls `time_trainer`."""
    usage = bench.run(command)
    seconds, on_gpu = json.loads(re.findall(r"measured: (.*)", usage.output)[-1])
    return Measured(seconds, on_gpu or usage.peak_memory)


def time_trainer(trainer: Any) -> None:
    import torch
    import transformers

    ends: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    trainer.add_callback(Stopwatch())
    trainer.train()
    seconds = ends[trainer.args.max_steps - 1] - ends[WARM_UP - 1]
    on_gpu = not trainer.args.use_cpu and torch.cuda.max_memory_allocated()
    print("measured:", json.dumps([seconds, on_gpu]))

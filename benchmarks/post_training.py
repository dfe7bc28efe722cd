"""SFT, DPO and GRPO beside TRL, and a pass whose logits would be most of its memory.

Run as a module, it makes the model and the data, or runs one of TRL's trainers.
"""

import json
import random
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, interleave, python
from benchmarks.figures import Ratio, show

_MODULE, _WORDS = "benchmarks.post_training", 49_152
_STEPS, _WARM_UP, _BATCH, _GROUP, _COMPLETION = 6, 2, 8, 4, 32
_RECIPES = {"sft": "hf_causal_lm", "dpo": "hf_dpo", "grpo": "hf_grpo"}


def evenness(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def _ours(bench: Bench, kind: str, data: str, batch: int, *more: str) -> tuple[float, float]:
    """The seconds of the steps after the warm-up, and the peak memory."""
    folder = bench.folder / "model"
    command = bench.launcher(
        *(f"recipe={_RECIPES[kind]}", f"recipe.model={folder}", f"recipe.data={folder}/{data}"),
        *("recipe.context=1024", "recipe.held_out=0", "train.shuffle=false", "train.log_every=1"),
        *(f"train.steps={_STEPS}", f"train.batch_size={batch}", *more),
    )
    usage = bench.run(command)
    run = bench.folder / re.findall(r"results: (.*)", usage.output)[-1]
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    seconds = sum(batch / row["samples_per_s"] for row in rows[_WARM_UP:])
    return seconds, usage.peak_memory if bench.hardware == "cpu" else rows[-1]["peak_memory"]


def _compare(bench: Bench, title: str, contenders: dict[str, Any], speed: float) -> None:
    results = interleave(bench.rounds, contenders)
    ours, theirs = contenders
    rates = {n: [(_STEPS - _WARM_UP) / seconds for seconds, _ in own] for n, own in results.items()}
    show(f"{title}, speed", "steps/s", rates, [Ratio(ours, theirs, least=speed)])
    peaks = {name: [peak for _, peak in own] for name, own in results.items()}
    show(f"{title}, peak memory", "MB", peaks, [Ratio(ours, theirs, 1)])


def logits(bench: Bench) -> None:
    bench.run(python(_MODULE, "make", str(bench.folder / "model")))
    chunked = partial(_ours, bench, "sft", "long.jsonl", _BATCH)
    whole = partial(chunked, "recipe._target_=benchmarks.whole_logits.WholeLogits")
    _compare(bench, "A pass of 4,000 tokens", {"in chunks": chunked, "all logits": whole}, 0.9)


def beside_trl(bench: Bench) -> None:
    """Both get the same tokens in each step, so the ratio of steps is that of tokens."""
    bench.run(python(_MODULE, "make", str(folder := bench.folder / "model")))

    def trl(kind: str) -> tuple[float, float]:
        usage = bench.run(python(_MODULE, kind, str(folder), bench.hardware))
        seconds, on_gpu = json.loads(re.findall(r"measured: (.*)", usage.output)[-1])
        return seconds, on_gpu or usage.peak_memory

    playing = [f"+recipe.rewards.even._target_={_MODULE}.evenness", f"recipe.generations={_GROUP}"]
    playing.append(f"recipe.sampling.max_tokens={_COMPLETION}")
    for kind in _RECIPES:
        batch, more = (_BATCH // 2, playing) if kind == "grpo" else (_BATCH, [])
        ours = partial(_ours, bench, kind, f"{kind}.jsonl", batch, *more)
        _compare(bench, kind.upper(), {"ours": ours, "TRL": partial(trl, kind)}, 1.2)


def _make(folder: Path) -> None:
    """A random Llama of 7 M parameters, and records whose lengths are spread as a chat set's."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<end>", *(f"w{number}" for number in range(1, _WORDS))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(
        vocab_size=_WORDS, num_attention_heads=4, tie_word_embeddings=True, eos_token_id=0, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    draw = random.Random(0)

    def text(typical: float, spread: float = 0.7) -> str:
        length = min(500, max(4, round(typical * draw.lognormvariate(0, spread))))
        return "".join(f" {word}" for word in draw.choices(words[1:], k=length))

    makers: dict[str, Any] = {
        "long": lambda: {"text": text(500, 0)},
        "sft": lambda: {"prompt": text(27), "completion": text(54)},
        "dpo": lambda: {"prompt": text(27), "chosen": text(54), "rejected": text(54)},
        "grpo": lambda: {"prompt": text(27)},
    }
    for name, make in makers.items():
        lines = (json.dumps(make()) + "\n" for _ in range(_STEPS * _BATCH))
        (folder / f"{name}.jsonl").write_text("".join(lines))


def _trl(kind: str, folder: Path, hardware: str) -> None:
    """TRL at its defaults, apart from fp32 and no recomputation, which are ours."""
    import datasets
    import torch
    import transformers
    import trl

    ends: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    settings: dict[str, Any] = {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH}
    settings |= {"train_sampling_strategy": "sequential", "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": hardware == "cpu", "bf16": False, "gradient_checkpointing": False}
    rewards = {"reward_funcs": evenness} if kind == "grpo" else {}
    if rewards:
        settings |= {"per_device_train_batch_size": _BATCH // 2 * _GROUP, "shuffle_dataset": False}
        settings |= {"num_generations": _GROUP, "max_completion_length": _COMPLETION}
    records = list(map(json.loads, (folder / f"{kind}.jsonl").read_text().splitlines()))
    getattr(trl, f"{kind.upper()}Trainer")(
        model=str(folder),
        args=getattr(trl, f"{kind.upper()}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(records),
        callbacks=[Stopwatch()],
        **rewards,
    ).train()
    peak = hardware != "cpu" and torch.cuda.max_memory_allocated()
    print("measured:", json.dumps([ends[_STEPS - 1] - ends[_WARM_UP - 1], peak]))


if __name__ == "__main__":
    if sys.argv[1] == "make":
        _make(Path(sys.argv[2]))
    else:
        _trl(sys.argv[1], Path(sys.argv[2]), sys.argv[3])

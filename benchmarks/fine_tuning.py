"""Fine-tuning on examples of mixed length, beside transformers' Trainer.

Run as a module, it makes the model and the data, or runs the Trainer.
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

_STEPS, _WARM_UP, _BATCH, _CONTEXT, _WORDS = 14, 2, 8, 512, 16_000
_MODULE = "benchmarks.fine_tuning"


def beside_trainer(bench: Bench) -> None:
    folder = bench.folder / "model"
    bench.run(python(_MODULE, "make", str(folder)))
    ours = partial(
        bench.launcher,
        *("recipe=hf_causal_lm", f"recipe.model={folder}", f"recipe.data={folder}/pairs.jsonl"),
        *(f"recipe.context={_CONTEXT}", "recipe.held_out=0", "train.shuffle=false"),
        *(f"train.steps={_STEPS}", f"train.batch_size={_BATCH}", "train.log_every=1"),
    )
    bench.run(python("launcher", "prepare", *ours()[3:]))
    lines = (folder / "pairs.jsonl").read_text().splitlines()[_WARM_UP * _BATCH :]
    tokens = sum(len("".join(json.loads(line).values()).split()) + 1 for line in lines)

    def launcher(*overrides: str) -> tuple[float, float]:
        usage = bench.run(ours(*overrides))
        run = bench.folder / re.findall(r"results: (.*)", usage.output)[-1]
        rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
        seconds = sum(_BATCH / row["samples_per_s"] for row in rows[_WARM_UP:])
        return seconds, usage.peak_memory if bench.hardware == "cpu" else rows[-1]["peak_memory"]

    def trainer() -> tuple[float, float]:
        usage = bench.run(python(_MODULE, "trainer", str(folder), bench.hardware))
        seconds, on_gpu = json.loads(re.findall(r"measured: (.*)", usage.output)[-1])
        return seconds, on_gpu or usage.peak_memory

    contenders: dict[str, Any] = {
        "unpacked": launcher,
        "packed": partial(launcher, "recipe.packing=true"),
    }
    results = interleave(bench.rounds, {**contenders, "Trainer": trainer})
    speeds = {name: [tokens / seconds for seconds, _ in each] for name, each in results.items()}
    wanted = [Ratio("unpacked", "Trainer", least=1), Ratio("packed", "Trainer", least=1.5)]
    show("Fine-tuning, speed", "tokens/s", speeds, wanted)
    peaks = {name: [peak for _, peak in each] for name, each in results.items()}
    show("Fine-tuning, peak memory", "MB", peaks, [Ratio(n, "Trainer", 1) for n in contenders])


def _make(folder: Path) -> None:
    """A random Llama of 13 M parameters, and pairs whose lengths are spread as a chat set's are."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<end>", *(f"w{number}" for number in range(1, _WORDS))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 320, "intermediate_size": 1024, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(
        vocab_size=_WORDS, num_attention_heads=5, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    draw = random.Random(0)
    with (folder / "pairs.jsonl").open("w") as file:
        for _ in range(_STEPS * _BATCH):
            length = min(_CONTEXT - 1, max(8, round(draw.lognormvariate(4.4, 0.7))))
            text = [f" {word}" for word in draw.choices(words[1:], k=length)]
            pair = {
                "prompt": "".join(text[: length // 3]),
                "completion": "".join(text[length // 3 :]),
            }
            file.write(json.dumps(pair) + "\n")


def _trainer(folder: Path, hardware: str) -> None:
    """The Trainer at its defaults, on the same tokens in the same batches."""
    import torch
    import transformers

    tokenizer, data, ends = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for pair in map(json.loads, (folder / "pairs.jsonl").read_text().splitlines()):
        prompt, completion = (tokenizer(text)["input_ids"] for text in pair.values())
        labels = [-100] * len(prompt) + completion + [0]
        data.append({"input_ids": prompt + completion + [0], "labels": labels})

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        max_steps=_STEPS,
        per_device_train_batch_size=_BATCH,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=hardware == "cpu",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, arguments, collate, data, callbacks=[Stopwatch()]).train()
    seconds = ends[_STEPS - 1] - ends[_WARM_UP - 1]
    print(
        "measured:", json.dumps([seconds, hardware != "cpu" and torch.cuda.max_memory_allocated()])
    )


if __name__ == "__main__":
    if sys.argv[1] == "make":
        _make(Path(sys.argv[2]))
    else:
        _trainer(Path(sys.argv[2]), sys.argv[3])

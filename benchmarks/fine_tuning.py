"""Fine-tuning on examples of mixed length, beside transformers' Trainer.

Run as a module, it makes the model and the data, or runs the Trainer.
"""

import random
import sys
from functools import partial
from pathlib import Path

from benchmarks import language_models as lm
from benchmarks.bench import Bench, interleave, python
from benchmarks.figures import Ratio, show

_MODULE, _CONTEXT = "benchmarks.fine_tuning", 512
_SCALES = {"cpu": lm.Scale(16_000, 320, 1024, 6, 5, steps=14), "cuda": lm.ON_A_GPU}


def beside_trainer(bench: Bench) -> None:
    scale, data = _SCALES[bench.hardware], bench.folder / "model" / "pairs.jsonl"
    bench.run(python(_MODULE, "make", str(data), bench.hardware))
    job = ["recipe=hf_causal_lm", *scale.overrides(data)]
    job.append(f"recipe.context={_CONTEXT * scale.stretch}")
    ours = partial(lm.measure_launcher, bench, scale.batch, *job)
    theirs = python(_MODULE, "trainer", str(data), bench.hardware)
    contenders = {
        "unpacked": ours,
        "packed": partial(ours, "recipe.packing=true"),
        "Trainer": partial(lm.measure_trainer, bench, theirs),
    }
    results = interleave(bench.rounds, contenders)
    timed = lm.read_records(data)[lm.WARM_UP * scale.batch :]
    tokens = sum(len("".join(pair.values()).split()) + 1 for pair in timed)
    speeds = {name: [tokens / each.seconds for each in own] for name, own in results.items()}
    wanted = [Ratio("unpacked", "Trainer", least=1), Ratio("packed", "Trainer", least=1.5)]
    show("Fine-tuning, speed", "tokens/s", speeds, wanted)
    peaks = {name: [each.peak_memory for each in own] for name, own in results.items()}
    show("Fine-tuning, peak memory", "MB", peaks, [Ratio(r.of, r.to, 1) for r in wanted])


def _make(data: Path, hardware: str) -> None:
    """The model, and pairs whose lengths are spread as a chat set's are."""
    scale = _SCALES[hardware]
    scale.save_model(data.parent)
    draw, words = random.Random(0), scale.vocabulary()[1:]

    def pair() -> dict[str, str]:
        length = scale.stretch * min(_CONTEXT - 1, max(8, round(draw.lognormvariate(4.4, 0.7))))
        text = [f" {word}" for word in draw.choices(words, k=length)]
        return {"prompt": "".join(text[: length // 3]), "completion": "".join(text[length // 3 :])}

    lm.write_records(data, (pair() for _ in range(scale.steps * scale.batch)))


def _trainer(data: Path, hardware: str) -> None:
    """The Trainer at its defaults, on the same tokens in the same batches."""
    import transformers

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(data.parent), []
    for pair in lm.read_records(data):
        prompt, completion = (tokenizer(text)["input_ids"] for text in pair.values())
        labels = [-100] * len(prompt) + completion + [0]
        examples.append({"input_ids": prompt + completion + [0], "labels": labels})
    arguments = transformers.TrainingArguments(**_SCALES[hardware].trainer_arguments(hardware))
    model = transformers.AutoModelForCausalLM.from_pretrained(data.parent)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    lm.time_trainer(transformers.Trainer(model, arguments, collate, examples))


if __name__ == "__main__":
    task, path, device = sys.argv[1:]
    {"make": _make, "trainer": _trainer}[task](Path(path), device)

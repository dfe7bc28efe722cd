"""SFT, DPO and GRPO beside TRL, and a pass whose logits would be most of its memory.

Run as a module, it makes the model and the data, or runs one of TRL's trainers.
"""

import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import language_models as lm
from benchmarks.bench import Bench, interleave, python
from benchmarks.figures import Ratio, show

_MODULE, _GROUP, _COMPLETION = "benchmarks.post_training", 4, 32
_SCALES = {"cpu": lm.Scale(49_152, 128, 384, 4, 4, steps=6), "cuda": lm.ON_A_GPU}
_RECIPES = {"long": "hf_causal_lm", "sft": "hf_causal_lm", "dpo": "hf_dpo", "grpo": "hf_grpo"}


def evenness(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def logits(bench: Bench) -> None:
    bench.run(_task(bench, "make"))
    chunked = partial(_ours, bench, "long")
    whole = partial(chunked, "recipe._target_=benchmarks.whole_logits.WholeLogits")
    _compare(bench, "A long pass", {"in chunks": chunked, "all logits": whole}, 0.9)


def beside_trl(bench: Bench) -> None:
    """Both get the same tokens in each step, so the ratio of steps is that of tokens."""
    bench.run(_task(bench, "make"))
    for kind in ("sft", "dpo", "grpo"):
        theirs = partial(lm.measure_trainer, bench, _task(bench, kind))
        _compare(bench, kind.upper(), {"ours": partial(_ours, bench, kind), "TRL": theirs}, 1.2)


def _task(bench: Bench, name: str) -> list[str]:
    return python(_MODULE, name, str(bench.folder / "model"), bench.hardware)


def _ours(bench: Bench, kind: str, *more: str) -> lm.Measured:
    scale, data = _SCALES[bench.hardware], bench.folder / "model" / f"{kind}.jsonl"
    job = [f"recipe={_RECIPES[kind]}", *scale.overrides(data), *more]
    job.append(f"recipe.context={1024 * scale.stretch}")
    if kind != "grpo":
        return lm.measure_launcher(bench, scale.batch, *job)
    job += [f"+recipe.rewards.even._target_={_MODULE}.evenness", f"recipe.generations={_GROUP}"]
    job.append(f"recipe.sampling.max_tokens={_COMPLETION}")
    return lm.measure_launcher(bench, scale.batch // 2, *job)


def _compare(
    bench: Bench, title: str, contenders: Mapping[str, Callable[[], lm.Measured]], speed: float
) -> None:
    results = interleave(bench.rounds, contenders)
    ours, theirs = contenders
    steps = _SCALES[bench.hardware].steps - lm.WARM_UP
    rates = {name: [steps / each.seconds for each in own] for name, own in results.items()}
    show(f"{title}, speed", "steps/s", rates, [Ratio(ours, theirs, least=speed)])
    peaks = {name: [each.peak_memory for each in own] for name, own in results.items()}
    show(f"{title}, peak memory", "MB", peaks, [Ratio(ours, theirs, 1)])


def _make(folder: Path, hardware: str) -> None:
    """The model, and records whose lengths are spread as a chat set's are."""
    scale = _SCALES[hardware]
    scale.save_model(folder)
    draw, words = random.Random(0), scale.vocabulary()[1:]

    def text(typical: float, spread: float = 0.7) -> str:
        length = scale.stretch * min(500, max(4, round(typical * draw.lognormvariate(0, spread))))
        return "".join(f" {word}" for word in draw.choices(words, k=length))

    makers: dict[str, Callable[[], dict[str, str]]] = {
        "long": lambda: {"text": text(500, 0)},
        "sft": lambda: {"prompt": text(27), "completion": text(54)},
        "dpo": lambda: {"prompt": text(27), "chosen": text(54), "rejected": text(54)},
        "grpo": lambda: {"prompt": text(27)},
    }
    for name, make in makers.items():
        records = (make() for _ in range(scale.steps * scale.batch))
        lm.write_records(folder / f"{name}.jsonl", records)


def _trl(kind: str, folder: Path, hardware: str) -> None:
    """TRL at its defaults, apart from the precision and no recomputation, which are ours."""
    import datasets
    import trl

    scale = _SCALES[hardware]
    settings = scale.trainer_arguments(hardware)
    rewards = {"reward_funcs": evenness} if kind == "grpo" else {}
    if rewards:
        settings |= {"per_device_train_batch_size": scale.batch // 2 * _GROUP}
        settings |= {"num_generations": _GROUP, "max_completion_length": _COMPLETION}
        settings |= {"shuffle_dataset": False}
    trainer = getattr(trl, f"{kind.upper()}Trainer")(
        model=str(folder),
        args=getattr(trl, f"{kind.upper()}Config")(**settings),
        train_dataset=datasets.Dataset.from_list(lm.read_records(folder / f"{kind}.jsonl")),
        **rewards,
    )
    lm.time_trainer(trainer)


if __name__ == "__main__":
    task, path, device = sys.argv[1:]
    if task == "make":
        _make(Path(path), device)
    else:
        _trl(task, Path(path), device)

"""Evaluate the plain PyTorch loop's final weights, for `verify` to compare with a job's metrics."""

import torch

from launcher.data.sources import Source
from launcher.framework import FrameworkRecipe
from launcher.model.objective import NamedMeans, named_means
from launcher.recipe import defines
from launcher.running import context
from launcher.training.evaluation.predictions import join, on_host
from launcher.verification.batches import BatchSplit, collate_per_micro_batch
from launcher.verification.plain import PlainTraining


@torch.no_grad()
def evaluate_baseline(training: PlainTraining) -> dict[str, float]:
    metrics = _evaluate_sets(training)
    if training.average and training.held_out:
        context.is_ema = True
        training.model.train()  # a module may have merged the weights that are about to change
        for name, average in training.average.items():
            training.model.get_parameter(name).copy_(average)
        metrics |= {f"ema_{name}": value for name, value in _evaluate_sets(training).items()}
    return {f"eval_{name}": value for name, value in metrics.items()}


def _evaluate_sets(training: PlainTraining) -> dict[str, float]:
    training.model.eval()
    metrics: dict[str, float] = {}
    for name, source in training.held_out.items():
        context.eval_set = name or None
        is_framework = isinstance(training.recipe, FrameworkRecipe)
        own = (_evaluate_framework if is_framework else _evaluate_set)(training, source)
        metrics |= {f"{name}_{key}" if name else key: value for key, value in own.items()}
    context.eval_set = None
    return metrics


def _evaluate_framework(training: PlainTraining, source: Source) -> dict[str, float]:
    recipe, trial = training.recipe, training.plan.trial
    assert isinstance(recipe, FrameworkRecipe) and trial
    recipe.before_evaluation()
    batches = collate_per_micro_batch(source, BatchSplit(micro_batch_size=1), trial.eval_batches)
    for number, micro in enumerate(micro for batch in batches for micro in batch.micros):
        training.seed_pass("evaluation", number)
        with training.hardware.compute_context(training.precision[0]):
            training.call(recipe.predict, micro)
    return recipe.after_evaluation()


def _evaluate_set(training: PlainTraining, source: Source) -> dict[str, float]:
    assert training.plan.trial
    sums: dict[str, tuple[float, float]] = {}
    rows, samples, start, terms = [], [], 0, set[str]()
    for batch in training.load(source, training.plan.trial.eval_batches):
        size, when = batch.samples, ("evaluation",)
        batch = training.rolled_out(batch, "evaluation", start)
        call, _ = training.make_loss_caller(training.recipe.loss, batch, size, when, start)
        for micro in sorted(batch.micros, key=lambda micro: micro.offset):
            counts, means = micro.counts or {}, NamedMeans()
            if micro.weight and defines(training.recipe, "loss"):
                with call(micro, 1.0) as result:
                    means = named_means(result, counts)
            terms.update(counts)
            for name, mean in means.items():
                usual = counts.get(name, micro.samples if counts else micro.weight)
                if weight := float(means.counts.get(name, usual)):
                    total, weights = sums.get(name, (0.0, 0.0))
                    sums[name] = (total + mean.item() * weight, weights + weight)
            if defines(training.recipe, "score"):
                with training.pass_context(micro, size, when, start):
                    rows.append(on_host(training.call(training.recipe.predict, micro)))
                samples.append(micro.samples)
        start += size
    metrics = {name: total / weight for name, (total, weight) in sums.items()}
    if terms:
        metrics["loss"] = sum(metrics.get(name, 0.0) for name in terms)
    scores = training.recipe.score(join(rows, samples)) if rows else {}
    return metrics | {name: float(value) for name, value in scores.items()}

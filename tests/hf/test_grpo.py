"""`recipe=hf_grpo`, against TRL's `GRPOTrainer` on the same completions."""

import json
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from launcher.recipes.hf.generation import SeededDraw
from launcher.recipes.hf.prompt_cache import ItemSource
from launcher.recipes.hf.prompts import PromptParser, prompt_of
from launcher.recipes.hf.rewards import Rewards
from transformers import AutoTokenizer

from launcher import Refusal
from launcher.data.seeding import sample_seeds
from tests.hf import models, post_training
from tests.hf.post_training import PROMPTS, STEPS, drawn, job, on_trl, weights_in, written
from tests.support.cells import engines, over
from tests.support.results import update_error

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = models.save(tmp_path_factory.mktemp("grpo"), tie_word_embeddings=True)
    path = folder / "generation_config.json"  # with many end tokens, for lengths that differ
    own = {
        "eos_token_id": [1, *range(20, 30)],
        "repetition_penalty": 2.0,
        "_from_model_config": False,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    return folder


def playing(model, tmp_path, *more):
    rewards = {name: f"{post_training.__name__}.{name}" for name in ("evenness", "letters")}
    own = [f"recipe.rewards.{name}._target_={path}" for name, path in rewards.items()]
    own += [f"recipe._target_={post_training.__name__}.Noting", "recipe.generations=4", "seed=1"]
    own += [
        "recipe.sampling.max_tokens=12",
        "train.batch_size=3",
        "recipe.reward_weights.letters=0.2",
    ]
    return job("hf_grpo", model, written(tmp_path, PROMPTS), *own, *more)


@pytest.mark.cpu_only
@pytest.mark.matrix(but=["2-0.1"])
@pytest.mark.parametrize(("updates", "beta"), [(1, 0.0), (2, 0.1)])
def test_losses_and_update_are_trls_on_the_same_completions(train, model, tmp_path, updates, beta):
    trl = pytest.importorskip("trl")
    own = [f"recipe.updates={updates}", f"recipe.beta={beta}", "recipe.sampling.temperature=0.8"]
    run = train(*playing(model, tmp_path, *own, "train.micro_batch_size=2", "recipe.epsilon=0.05"))
    groups = [
        [
            ids
            for seed in sample_seeds(1, step, range(3))
            for ids in drawn(run)[f"drawn-{step}-{seed}"]
        ]
        for step in range(1, STEPS + 1)
    ]
    assert len({len(ids) for ids in groups[0]}) > 3

    def replay(prompts, trainer):
        options = {"add_generation_prompt": True, "return_dict": False}
        ids = trainer.processing_class.apply_chat_template(prompts, **options)
        return {"prompt_ids": ids, "completion_ids": groups.pop(0), "logprobs": None}

    options = {"per_device_train_batch_size": 12, "num_generations": 4, "shuffle_dataset": False}
    options |= {"num_iterations": updates, "beta": beta, "temperature": 0.8, "epsilon": 0.05}
    options |= {"reward_weights": [1, 0.2], "max_steps": STEPS * updates}
    rewards = [post_training.evenness, post_training.letters]
    rows, theirs = on_trl(
        *(trl.GRPOTrainer, trl.GRPOConfig, model, PROMPTS, tmp_path, options),
        reward_funcs=rewards,
        rollout_func=replay,
    )
    last = rows[updates - 1 :: updates]
    for name in ("loss", "grad_norm", *["kl"] * bool(beta)):
        assert run.column(name) == pytest.approx([row[name] for row in last], 1e-3, 1e-6), name
    assert run.column("reward") == pytest.approx([row["reward"] for row in rows[::updates]], 1e-5)
    assert updates == 1 or max(run.column("clipped")) > 0
    final, expected = weights_in(run.path / "pretrained"), theirs.state_dict()
    assert update_error(final, {name: expected[name] for name in final}, weights_in(model)) < 1e-4
    assert "[reward " in next(run.path.rglob("completions/*")).read_text()


@pytest.mark.matrix(but=["fsdp*x2-cuda-False", "colossalai2*x3-cpu-True"])
@pytest.mark.parametrize("adapts", [False, True])
@over(ranks=[1, 2, 3], keep=engines("32"))
def test_same_completions_and_weights_however_it_is_run(
    train, model, tmp_path, cell, ranks, adapts
):
    own = playing(model, tmp_path, "recipe.beta=0.1", "checkpoint.keep_every=1")
    own += ["recipe.lora.rank=2", "recipe.lora.merge=true"] * adapts
    plain = train(*own)
    how = [*own, *cell.overrides(), "train.micro_batch_size=1"]
    split = train(*how, ranks=ranks)
    resumed = train(*how, f"checkpoint.load='{plain.path}/checkpoints/step-000001'", ranks=ranks)
    assert drawn(split) == drawn(plain) and len(drawn(plain)) == 3 * STEPS
    assert drawn(resumed) == {n: ids for n, ids in drawn(plain).items() if "drawn-1-" not in n}
    for run in (split, resumed):
        final = (weights_in(each.path / "pretrained") for each in (run, plain))
        assert update_error(*final, weights_in(model)) < 3 * cell.tolerance


def assert_two_ranks_draw_the_same(train, model, tmp_path, *how):
    own = playing(model, tmp_path, "recipe.held_out=0.25", "train.steps=2")
    plain, together = train(*own), train(*own, *how, ranks=2)
    assert drawn(together) == drawn(plain)
    assert together.column("eval_reward") == pytest.approx(plain.column("eval_reward"))
    final = (weights_in(each.path / "pretrained") for each in (together, plain))
    assert update_error(*final, weights_in(model)) < 1e-4


@pytest.mark.matrix
@over(ranks=[2], keep=lambda cell: engines("32")(cell) and cell.engine in ("fsdp", "deepspeed3"))
def test_ranks_that_generate_on_sharded_weights_draw_the_same(train, model, tmp_path, cell, ranks):
    how = [*cell.overrides(), "train.gather_for_rollout=false"]
    assert_two_ranks_draw_the_same(train, model, tmp_path, *how)


@pytest.mark.matrix
def test_ranks_that_generate_with_tensor_parallelism_draw_the_same(train, model, tmp_path):
    how = ["strategy=fsdp", "strategy.tensor_parallel=2"]
    assert_two_ranks_draw_the_same(train, model, tmp_path, *how)


TYPED = {
    "day": date(2024, 2, 29),
    "moment": datetime(2024, 2, 29, 1, 2, 3, 4, tzinfo=timezone.utc),
    "clock": time(23, 59),
    "span": timedelta(days=-2, microseconds=7),
    "raw": b"\x00\xff",
    "price": Decimal("0.10"),
    "nested": {"days": [date(1999, 1, 1)], "$type": "date"},
}


def sees_types(completions, **others):
    return [float(all(others[name][0] == value for name, value in TYPED.items()))] * len(
        completions
    )


@pytest.mark.cpu_only
def test_reward_function_gets_parquet_columns_with_their_types(train, model, tmp_path):
    pq.write_table(pa.Table.from_pylist([{"prompt": "blue?"} | TYPED] * 2), tmp_path / "p.parquet")
    own = [f"recipe.rewards.types._target_={__name__}.sees_types", "recipe.generations=2"]
    own += ["recipe.sampling.max_tokens=2", "train.batch_size=2", "train.steps=1"]
    assert train(*job("hf_grpo", model, tmp_path / "p.parquet", *own)).column("reward") == [1]


@pytest.mark.cpu_only
def test_column_of_objects_is_left_out_with_a_warning(model, tmp_path):
    pictures = (None, object(), None)
    records = [Mock(columns={"prompt": "blue?", "picture": p, "answer": 4}) for p in pictures]
    data = Mock(identity=[str(tmp_path)], by_file=lambda _: [records])
    pretrained = Mock(tokenizer=AutoTokenizer.from_pretrained(model), tokenizer_files=[])
    items = ItemSource(data, pretrained, PromptParser({}, ()), prompt_of, 64, 8, "drop").items()
    assert [items[number]["columns"] for number in range(3)] == [{"answer": 4}] * 3
    assert items.stats.warnings[0].startswith("has objects, such as images, in the column picture")


@pytest.mark.cpu_only
def test_seeded_draws_follow_the_softmax():
    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0, 0.5, -1.0, 1.5])
    draw = SeededDraw([(seed, 0) for seed in range(4000)], len(logits))
    tokens = torch.cat([draw(None, logits.expand(4000, -1)).argmax(1) for _ in range(5)])
    shares = tokens.bincount() / len(tokens)
    torch.testing.assert_close(shares, logits.softmax(0), atol=0.01, rtol=0)
    assert shares[2] == 0


@pytest.mark.cpu_only
def test_rewards_may_be_written_in_any_of_trls_ways():
    async def remote(completions, log_metric, trainer_state, **others):
        log_metric("calls", 1)
        return [len(text) for text in completions]

    def maker(bonus):
        return lambda answer, **others: torch.tensor(answer) + bonus

    class Judge:
        def __call__(self, completions):
            completions.clear()
            return [None, 1]

    item = {"prompt": "?", "columns": {"answer": 10}}
    rewards = Rewards({"c": Judge, "a": remote, "b": partial(maker, bonus=1)}, {"b": 2})
    total, metrics = rewards(item, [[1], [2]], ["x", "yy"])
    assert total.tolist() == [23, 25] and metrics["calls"] == metrics["reward/c"] == [1]
    with pytest.raises(Refusal, match=r"recipe.rewards.a gave 0.5 for 2 completions"):
        Rewards({"a": lambda **others: 0.5}, {})(item, [[1], [2]], ["x", "yy"])

"""`hf_causal_lm` from fresh weights, on weighted sources, token shards and `input_ids`."""

import json

import numpy as np
import pytest
import torch
import transformers
from launcher.recipes.hf_causal_lm import CausalLM

from launcher import Refusal
from tests.hf import models
from tests.support.results import update_error

pytestmark = pytest.mark.slow


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def architecture(folder, kind="llama", **options):
    sizes = {**models.SIZES, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, **options}
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(folder)
    return folder


@pytest.mark.matrix(but=["cpu"])
def test_model_trains_from_its_config_on_weighted_sources_with_a_loss_for_each(cli):
    architecture(cli.folder / "model")
    np.random.default_rng(0).integers(0, 50, 400, np.uint16).tofile(cli.folder / "noise.bin")
    write_lines(
        cli.folder / "counts.jsonl", [{"input_ids": [*range(5 + n % 4)]} for n in range(20)]
    )
    job = ["recipe=hf_causal_lm", "recipe.model=./model", "recipe.context=9", "optimizer.lr=0.01"]
    job += ["+recipe.sources.noise={data:noise.bin,weight:3,token_dtype:uint16}", "train.steps=20"]
    job += ["+recipe.sources.counts={data:counts.jsonl,weight:1}", "optimizer.eps=1e-4"]
    cli(*job).refused("recipe.from_scratch=true")
    job += ["recipe.from_scratch=true"]
    run = cli.train("run", *job)
    last = run.record["metrics"]
    assert last["eval_loss/counts"] < 2 < 3.5 < last["eval_loss/noise"]
    assert (last["share/noise"], last["epochs/counts"]) == (0.75, pytest.approx(40 / 18))

    model = transformers.AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    held_out = torch.tensor(np.fromfile(cli.folder / "noise.bin", np.uint16).tolist())
    held_out = held_out.unfold(0, 9, 8)[-5:]
    expected = model(held_out, labels=held_out).loss.item()
    assert last["eval_loss/noise"] == pytest.approx(expected, rel=1e-5)

    how = ["strategy=fsdp", "hardware.devices=2", "train.micro_batch_size=3", "recipe.packing=true"]
    split = cli.train("split", *job, *how)
    assert (
        update_error(split.weights, run.weights, {n: 0 * t for n, t in run.weights.items()}) < 1e-4
    )
    for name in ("loss/noise", "loss/counts", "items_seen"):
        assert split.column(name) == pytest.approx(run.column(name), rel=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_fresh_weights_are_distributed_as_transformers_draws_them(tmp_path, kind):
    from launcher.model.weights import take_initial_values

    folder = architecture(tmp_path, kind, hidden_size=64, intermediate_size=64)
    recipe = CausalLM(str(folder), from_scratch=True)
    ours = dict(take_initial_values(recipe, recipe.model(), 0, torch.float32))
    theirs = transformers.AutoModelForCausalLM.from_config(recipe.pretrained.config)
    for name, weight in theirs.named_parameters():
        expected = pytest.approx([weight.mean().item(), weight.std().item()], rel=0.15, abs=0.03)
        assert [ours[name].mean().item(), ours[name].std().item()] == expected, name


def examples(tmp_path, record, **options):
    data = write_lines(tmp_path / "data.jsonl", [record])
    folder = models.save(tmp_path / "model")
    recipe = CausalLM(str(folder), str(data), context=4, held_out=0, **options)
    return [ids.where(on, -1).tolist() for ids, on in recipe.train_data()]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [5, 6, 7, 8, 9, 10]}, [[5, 6, 7, 8], [8, 9, 10]]),
        ({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}, [[5, 6]]),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, [[-1, -1, 7]]),
        ({"input_ids": "[5, 6, 7]", "completion_mask": [0, 1, 1]}, [[-1, 6, 7]]),
    ],
)
def test_input_ids_are_learnt_as_their_masks_say(tmp_path, record, expected):
    assert examples(tmp_path, record) == expected


@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "shift"),
        ({"input_ids": [5, 6000]}, "the model has 112 tokens"),
        ({"input_ids": [5, 6], "labels": [5]}, "one for each token"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "none of its tokens"),
    ],
)
def test_input_ids_that_would_teach_the_wrong_thing_are_refused(tmp_path, record, phrase):
    with pytest.raises(Refusal, match=phrase):
        examples(tmp_path, record)


def test_text_comes_before_input_ids_unless_those_are_named(tmp_path):
    record = {"text": "a", "input_ids": [7, 8]}
    assert examples(tmp_path, record) != [[7, 8]]
    assert examples(tmp_path, record, columns={"input_ids": "input_ids"}) == [[7, 8]]

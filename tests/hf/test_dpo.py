"""`recipe=hf_dpo`, against TRL's `DPOTrainer`."""

import math

import pytest
import torch
from launcher.recipes.hf_dpo import DPO

from launcher import Refusal
from tests.hf import models
from tests.hf.post_training import (
    CHATS,
    TEXTS,
    in_any_precision,
    job,
    on_trl,
    turn,
    weights_in,
    written,
)
from tests.support.cells import over
from tests.support.results import update_error

pytestmark = pytest.mark.slow
LORA = ["recipe.lora.rank=2", "recipe.lora.merge=true"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("dpo"), tie_word_embeddings=True)


@pytest.mark.cpu_only
@pytest.mark.matrix(but=["chats-False", "texts-True"])
@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("records", [CHATS, TEXTS], ids=["chats", "texts"])
def test_losses_and_update_are_trls(train, model, tmp_path, records, adapts):
    trl = pytest.importorskip("trl")
    own = job("hf_dpo", model, written(tmp_path, records), "train.batch_size=4", "recipe.beta=0.3")
    own += LORA * adapts
    run = train(*own, "train.micro_batch_size=3", f"recipe.packing={adapts}")
    first = adapts and train(*own, "optimizer.lr=0").path / "adapter"
    options = {"per_device_train_batch_size": 4, "beta": 0.3}
    rows, theirs = on_trl(trl.DPOTrainer, trl.DPOConfig, model, records, tmp_path, options, first)
    names = {"loss": "loss", "margin": "rewards/margins", "grad_norm": "grad_norm"}
    for ours, name in names.items():
        assert run.column(ours) == pytest.approx([row[name] for row in rows], 1e-4, 1e-5)
    final, initial = weights_in(run.path / "pretrained"), weights_in(model)
    expected = (theirs.merge_and_unload() if adapts else theirs).state_dict()
    assert update_error(final, {name: expected[name] for name in final}, initial) < 1e-4


@pytest.mark.matrix(but=["gemini-bf16*cpu-False"])
@pytest.mark.parametrize("adapts", [False, True])
@over(ranks=[3], keep=in_any_precision)
def test_every_engine_gives_the_same_update(train, model, tmp_path, cell, ranks, adapts):
    own = job("hf_dpo", model, written(tmp_path, CHATS), "train.batch_size=4", *LORA * adapts)
    runs = train(*own, *cell.overrides(), "train.micro_batch_size=1", ranks=ranks), train(*own)
    assert runs[1].column("loss")[0] == pytest.approx(math.log(2))
    final = (weights_in(run.path / "pretrained") for run in runs)
    assert update_error(*final, weights_in(model)) < 3 * cell.tolerance


ASKED, GOOD, BAD = turn("user", "Sky?"), turn("assistant", "blue"), turn("assistant", "red")
LAYOUTS = {
    "implicit": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "ultrafeedback": {"prompt": "Sky?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "answers as turns": {"prompt": "Sky?", "chosen": GOOD, "rejected": BAD},
    "answers as text": {"prompt": ASKED, "chosen": "blue", "rejected": "red"},
    "orca": {"system": "", "question": "Sky?", "chosen": "blue", "rejected": "red"},
    "empty prompt": {"prompt": "", "question": "Sky?", "chosen": "blue", "rejected": "red"},
    "alpaca": {"Instruction": "Sky?", "input": "", "chosen": "blue", "rejected": "red"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "blue"},
        "rejected": {"from": "gpt", "value": "red"},
    },
}


def items(model, tmp_path, *records, **options):
    data = str(written(tmp_path, records))
    recipe = DPO(model=str(model), data=data, **{"context": 64, "held_out": 0, **options})
    recipe.prepare()
    return list(recipe.train_data())


@pytest.mark.cpu_only
def test_common_layouts_give_the_same_tokens(model, tmp_path):
    explicit = {"prompt": ASKED, "chosen": GOOD, "rejected": BAD}
    first, *others = items(model, tmp_path, explicit, *LAYOUTS.values())
    assert dict(zip(LAYOUTS, others, strict=True)) == dict.fromkeys(LAYOUTS, first)
    texts = [{"prompt": "Sky is", "chosen": " blue", "rejected": " red"}]
    texts += [{"chosen": "Sky is blue", "rejected": "Sky is red"}]
    texts += [{"prompt": "Sky is", **texts[1]}]
    explicit, implicit, repeated = items(model, tmp_path, *texts)
    assert (
        explicit == implicit == repeated
        and explicit["ids"][0][-1] == models.tokenizer().eos_token_id
    )


@pytest.mark.cpu_only
def test_bad_records_are_refused_by_their_line(model, tmp_path):
    long = {"prompt": "a", "chosen": "b" * 70, "rejected": "c"}
    bad = {
        "needs rejected": {"prompt": "a", "chosen": "b"},
        "no prompt that both": {"chosen": ASKED + GOOD, "rejected": turn("user", "Sea?") + BAD},
        "no prompt, and its answers": {"query": "Capital?", "chosen": "Paris", "rejected": "Porto"},
        "a history": {"instruction": "a", "history": [["b", "c"]], "chosen": "d", "rejected": "e"},
        "ends with the assistant": {"messages": ASKED + GOOD, "chosen": "blue", "rejected": "red"},
        "it has 74 tokens": long,
    }
    for message, record in bad.items():
        with pytest.raises(Refusal, match=f"line 2: .*{message}"):
            items(model, tmp_path, TEXTS[0], record)
    assert [len(ids) for ids in items(model, tmp_path, long, long="cut")[0]["ids"]] == [64, 5]


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["llama", "falcon"])
def test_dropout_is_off(tmp_path, kind):
    model = models.save(tmp_path / "model", kind, attention_dropout=0.5, hidden_dropout=0.5)
    recipe = DPO(model=str(model), data=str(written(tmp_path, TEXTS)), context=64)
    built, ids = recipe._adapted(recipe.pretrained.whole()), torch.arange(9)[None]
    assert torch.equal(built.train()(ids).logits, built(ids).logits)

"""The shipped recipes."""

import ast
import importlib
import json

import pytest
import torch
from launcher.recipes.char_lm import CharLM
from launcher.recipes.hf_causal_lm import CausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.base.errors import Refusal
from tests.support.cells import one_of_each, over
from tests.support.results import update_error
from tests.support.server import ROOT

pytestmark = pytest.mark.slow

RECORDS = [
    {"prompt": "q" * (1 + n % 5) + " →", "completion": " да" * (1 + n % 3)} for n in range(20)
]


def test_digits_reaches_97_percent(train):
    metrics = train("recipe=digits", "train.log_every=100").record["metrics"]
    assert metrics["eval_accuracy"] >= 0.97
    assert metrics["eval_macro_f1"] == pytest.approx(metrics["eval_accuracy"], abs=0.01)


def test_char_lm_predicts_each_held_out_character_once(tmp_path):
    text = "".join(chr(0x4E00 + n) for n in range(300)) + "\n"
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    recipe = CharLM(str(tmp_path / "text"), context=8)
    targets = torch.stack(list(recipe.eval_data()))[:, 1:]
    assert "".join(recipe.alphabet[token] for token in targets[targets >= 0]) == text[271:]
    last = recipe.train_data()[len(recipe.train_data()) - 1]
    assert recipe.alphabet[last[-1]] == text[269]


@pytest.fixture(scope="module")
def folder(pretrained):
    (pretrained / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in RECORDS))
    return pretrained


def fine_tuning(folder):
    return [
        *("recipe=hf_causal_lm", f"recipe.model='{folder}'", f"recipe.data='{folder}/data.jsonl'"),
        *("optimizer=sgd", "optimizer.lr=0.3", "train.steps=4", "train.batch_size=6"),
        "train.micro_batch_size=2",
    ]


@pytest.mark.matrix(but=["colossalai2*cpu"])
@over(ranks=[2], keep=one_of_each("32", "16"))
def test_fine_tuning_is_the_same_under_every_strategy(train, folder, cell, ranks):
    alone = train(*fine_tuning(folder), "strategy=single")
    run = train(*fine_tuning(folder), *cell.overrides(), ranks=ranks)
    initial = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    assert update_error(run.weights, alone.weights, initial) < cell.tolerance


def test_export_loads_and_has_the_reported_loss_on_completions(train, folder):
    run = train(*fine_tuning(folder), "train.micro_batch_size=1")
    model = AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    tokenizer = AutoTokenizer.from_pretrained(run.path / "pretrained")
    total = count = 0
    for record in RECORDS[-2:]:
        prompt, completion = (tokenizer(text)["input_ids"] for text in record.values())
        labels = torch.tensor([[-100] * len(prompt) + completion + [0]])
        loss = model(torch.tensor([prompt + completion + [0]]), labels=labels).loss
        total, count = total + loss.item() * (len(completion) + 1), count + len(completion) + 1
    assert run.record["metrics"]["eval_loss"] == pytest.approx(total / count, rel=1e-5)


@pytest.mark.cpu_only
def test_prepare_command_caches_the_tokens(cli, folder, tmp_path):
    cache = tmp_path / "cache"
    cli("prepare", *fine_tuning(folder), LAUNCHER_CACHE=str(cache)).expect(0)
    assert any(cache.glob("*/tokens"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"}', "prompt and completion"),
        (json.dumps(RECORDS[0] | {"prompt": "a" * 200}), "tokens"),
    ],
    ids=["keys", "long"],
)
def test_bad_example_is_refused_with_its_line_number(folder, tmp_path, line, cause):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(Refusal, match=f"line 3: .*{cause}"):
        CausalLM(str(folder), str(tmp_path / "data.jsonl")).prepare()


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("recipes/**/*.py"), *ROOT.glob("launcher/starter/*.py")],
    ids=lambda p: p.name,
)
def test_recipes_and_starter_import_only_the_public_api(path):
    public = (
        "",
        "cache",
        "hardware",
        "loggers",
        "plugins",
        "precision",
        "strategies",
        "text",
        "values",
        "weights",
    )
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("launcher"):
            assert node.module.removeprefix("launcher").lstrip(".") in public
            names = {alias.name for alias in node.names}
            assert names <= set(importlib.import_module(node.module).__all__)


@pytest.mark.matrix
def test_gan_draws_the_digit_that_it_is_asked_for(cli):
    run = cli.train("run", "recipe=gan", "train.steps=1600")
    assert run.record["metrics"]["eval_recognised"] > 0.5  # chance is 0.1
    assert (run.path / "media/ema%2Fsamples/step-001600.png").exists()


@pytest.mark.matrix
def test_contrastive_training_reaches_90_percent_under_a_sharded_strategy(cli):
    sharded = ["strategy=colossalai", "hardware.devices=2", "train.steps=150"]
    untrained = cli("evaluate", "recipe=contrastive", "--json").expect(0).out
    assert json.loads(untrained)["eval_accuracy"] < 0.5
    assert cli.train("run", "recipe=contrastive", *sharded).record["metrics"]["eval_accuracy"] > 0.9

"""Fine-tuning, against transformers' Trainer and PEFT's own loading."""

import copy
import json

import peft
import pytest
import torch
import transformers
from launcher.recipes.hf.lora import Lora
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import launcher
from launcher import Refusal
from tests.hf import models
from tests.hf.models import examples, tuning
from tests.support.cells import one_of_each, over
from tests.support.results import update_error

pytestmark = pytest.mark.slow

EXPERTS = {"kind": "mixtral", "num_local_experts": 3, "router_aux_loss_coef": 0.5}
EXPERTS |= {"experts_implementation": "eager"}


def by_trainer(model, folder, scratch):
    """The losses of four clipped steps of AdamW, on the recipe's tokens in their order."""
    data = [
        {"input_ids": ids, "labels": [t if on else -100 for t, on in zip(ids, learnt, strict=True)]}
        for ids, learnt in examples(folder, folder / "chats.jsonl")
    ]

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

    tokenizer = models.tokenizer()
    tokenizer.pad_token = "<unk>"
    settings = {"learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-4, "max_steps": 4}
    settings |= {"per_device_train_batch_size": 6, "lr_scheduler_type": "constant"}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(scratch, **settings)
    trainer = InOrder(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), data)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


AS_TRAINER = ["optimizer=adamw", "optimizer.lr=0.01", "optimizer.weight_decay=0.1"]
AS_TRAINER += [
    "optimizer.eps=1e-4",
    "scheduler=constant",
    "train.shuffle=false",
    "recipe.held_out=0",
]
SPLIT = ["strategy=fsdp", "hardware.devices=2", "train.micro_batch_size=2"]


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"dtype": torch.bfloat16, "tie_word_embeddings": True}, SPLIT),
        ({"kind": "mistral", "sliding_window": 9}, ["recipe.packing=true"]),
        ({**EXPERTS, "output_router_logits": True}, []),
    ],
    ids=["split", "packed", "router-loss"],
)
def test_losses_and_update_match_transformers_trainer(train, tmp_path, options, more):
    folder = models.save(tmp_path / "model", **options)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    initial = copy.deepcopy(model.state_dict())
    losses = by_trainer(model, folder, tmp_path / "trainer")
    run = train(*tuning(folder, *AS_TRAINER, *more), ranks=2 if more == SPLIT else 1)
    assert run.column("loss") == pytest.approx(losses, rel=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    assert update_error(exported.state_dict(), model.state_dict(), initial) < 1e-4


def logits(model):
    return model.eval()(torch.arange(5, 25)[None]).logits.detach()


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=one_of_each("32", "bf16"))
def test_lora_with_packing_is_the_same_under_every_strategy(train, llama, cell, ranks):
    alone = train(*tuning(llama, "recipe.lora.rank=2", "strategy=single"))
    run = train(
        *tuning(llama, "recipe.lora.rank=2", "recipe.packing=true"), *cell.overrides(), ranks=ranks
    )
    got, expected = (load_file(r.path / "adapter/adapter_model.safetensors") for r in (run, alone))
    initial = {name: 0 * tensor for name, tensor in expected.items() if "lora_B" in name}
    assert update_error(got, expected, initial) < cell.tolerance


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "gpt2"}, {"lacking": 3}, {**EXPERTS, "kind": "phimoe"}],
    ids=["llama", "gpt2", "resized", "experts"],
)
def test_the_adapter_and_the_merged_weights_give_the_trained_model(cli, tmp_path, options):
    folder = models.save(tmp_path / "model", **options)
    run = cli.train("run", *tuning(folder, "recipe.lora.rank=2", "recipe.lora.merge=true"))
    trained = logits(launcher.Run(run.path).model())
    assert any("resized" in n for n in run.record["notices"]) == ("lacking" in options)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    torch.testing.assert_close(logits(adapted), trained)
    merged = AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    torch.testing.assert_close(logits(merged), trained, atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert (logits(adapted) - trained).abs().max() > 0.1


def test_a_head_that_only_the_config_calls_tied_is_exported(train, tmp_path):
    config = json.loads((path := models.save(tmp_path / "model") / "config.json").read_text())
    path.write_text(json.dumps(config | {"tie_word_embeddings": True}))
    run = train(*tuning(path.parent))
    exported = AutoModelForCausalLM.from_pretrained(run.path / "pretrained")
    assert torch.equal(exported.lm_head.weight, run.weights["lm_head.weight"])


def test_an_adapter_on_other_weights_than_the_models_is_merged_with_a_warning(
    train, llama, tmp_path
):
    first = train(*tuning(llama, "recipe.lora.rank=2"))
    assert not (first.path / "pretrained").exists()
    other = models.save(tmp_path / "other") / "model.safetensors"
    save_file({name: 2 * t for name, t in load_file(other).items()}, other, {"format": "pt"})
    run = train(*tuning(other.parent, "recipe.lora.rank=2", f"checkpoint.init_from='{first.path}'"))
    assert "adapter/ does not fit" in run.record["notices"][-1]
    assert (run.path / "pretrained").exists()


def test_freeze_patterns_freeze_the_matching_parameters(train, llama):
    run = train(*tuning(llama, "recipe.freeze=[embed_tokens,'layers.[01].mlp','*norm']"))
    initial = load_file(llama / "model.safetensors")
    kept = {name for name, tensor in run.weights.items() if torch.equal(tensor, initial[name])}
    parts = ("embed_tokens", "0.mlp", "1.mlp", "norm")
    assert kept == {name for name in initial if any(part in name for part in parts)}


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({"kind": "bert", "pad_token_id": 2}, {}, "sees the tokens after it"),
        ({"kind": "mamba", "state_size": 4}, {"packing": True}, "it mixes them"),
        ({}, {"freeze": "embed_token"}, "mean model.embed_tokens"),
        ({}, {"lora": Lora(2, targets=["q_prj"])}, "mean q_proj"),
        ({"tie_word_embeddings": True}, {"lora": Lora(2, targets="lm_head", merge=True)}, "shares"),
    ],
    ids=["encoder", "recurrent", "freeze", "targets", "tied"],
)
def test_unsupported_models_and_options_are_refused(tmp_path, model, options, cause):
    with pytest.raises(Refusal, match=cause):
        examples(folder := models.save(tmp_path, **model), folder / "chats.jsonl", **options)


@pytest.mark.matrix
@pytest.mark.cpu_only  # it reads resident memory; tests/contract/test_memory.py counts a GPU's
def test_no_rank_holds_the_whole_model_at_the_start_or_in_the_export(cli, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 24}
    large = models.save(tmp_path / "large", dtype=torch.bfloat16, **sizes)
    settings = ["strategy=fsdp", "train.steps=1", "train.batch_size=1", "recipe.held_out=0"]
    settings += ["recipe.lora.rank=1", "recipe.lora.targets=q_proj", "recipe.lora.merge=true"]
    run = cli.train(
        "run",
        *tuning(large, *settings, "hardware.devices=3", "recipe._target_=tests.hf.models.Measured"),
    )
    whole = (run.path / "pretrained/model.safetensors").stat().st_size
    at_start, in_export = json.loads((run.path / "peaks").read_text())
    assert at_start < 0.6 * whole and in_export < 0.2 * whole

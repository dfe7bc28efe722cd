"""A user's DeepSpeed JSON. The files here have the forms that public projects use."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import Refusal
from tests import recipes
from tests.support.cells import Cell
from tests.support.plain import Setting, plain_run
from tests.support.ranks import plan_for
from tests.support.results import update_error

ALL_AUTO = """\ufeff{
  // as a Hugging Face Trainer wants it\r
  "fp16": {"enabled": "auto", "initial_scale_power": 8, "loss_scale_window": 1000, "hysteresis": 2},
  "bfloat16": {"enabled": "auto"},
  "amp": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
  "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
  "zero_optimization": {
    "stage": 3, "cpu_offload": true, "sub_group_size": 1e9, "allgather_bucket_size": 5e8,
    "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto",
    "stage3_gather_fp16_weights_on_model_save": true
  },
  "zero_allow_untested_optimizer": false, "steps_per_print": 77,
  "train_batch_size": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"
}"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed") / "ds.json"


def reconciled(file, config, *overrides):
    file.write_text(config if isinstance(config, str) else json.dumps(config))
    return plan_for("strategy=deepspeed", f"strategy.config='{file}'", *overrides)


def test_auto_values_are_filled_in_on_a_copy_and_the_run_matches_plain_pytorch(train, file):
    file.write_bytes(ALL_AUTO.encode())
    setting = Setting(micro_batch_size=2)
    arguments = ["recipe=line", "strategy=deepspeed", f"strategy.config='{file}'", "precision=16"]
    run = train(*arguments, *setting.overrides(), ranks=2)
    expected = plain_run(recipes.Line, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < 5e-3
    assert run.column("loss_scale") == [256] * 9
    assert file.read_bytes() == ALL_AUTO.encode()

    saved = json.loads((run.path / "deepspeed.json").read_text())
    assert (saved["train_batch_size"], saved["gradient_accumulation_steps"]) == (7, 2)
    assert (saved["gradient_clipping"], saved["steps_per_print"]) == (0.5, 77)
    assert (saved["fp16"]["enabled"], saved["bf16"]["enabled"]) == (True, False)
    assert saved["zero_optimization"]["offload_optimizer"]["device"] == "cpu"
    assert "500000000," in (run.path / "deepspeed.json").read_text()
    notices = "\n".join(run.record["notices"])
    for phrase in ("optimizer block is accepted", "scheduler block", "zero_allow_untested"):
        assert phrase in notices


# Settings that are passed on, and move tensors differently. A GPU run has the overlap by default.
TUNING = {
    "overlap": {"overlap_comm": True, "reduce_bucket_size": 40},
    "round-robin": {"round_robin_gradients": True, "allgather_bucket_size": 30},
    "aligned": {"round_robin_gradients": True, "parameter_alignment": True, "sub_group_size": 50},
    "loose": {"reduce_scatter": False, "contiguous_gradients": False},
    "frugal": {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}


@pytest.mark.matrix(but=["cpu-overlap-deepspeed2", "cpu-aligned-deepspeed1"])
@pytest.mark.slow
@pytest.mark.parametrize("cell", [Cell("deepspeed", "32", stage) for stage in range(4)], ids=str)
@pytest.mark.parametrize("tuning", TUNING)
def test_performance_settings_change_neither_the_training_nor_a_resume(train, file, tuning, cell):
    file.write_text(json.dumps({"zero_optimization": {"stage": cell.stage, **TUNING[tuning]}}))
    setting = Setting("adamw")
    common = ["recipe=tangle", *setting.overrides(), "train.micro_batch_size=2"]
    tuned = ["strategy=deepspeed", f"strategy.config='{file}'", *common]
    run = train(*tuned, ranks=2, stop_after=3)
    train(*common, resume=run, stop_after=3)
    run = train(*tuned, ranks=2, resume=run)
    expected = plain_run(recipes.Tangle, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5


def test_lossy_setting_gets_a_notice(file):
    plan = reconciled(file, {"communication_data_type": "bf16"})
    assert plan.notices == ["DeepSpeed's communication_data_type rounds the gradients to bf16."]


def maybe(values):
    return st.just("auto") | st.sampled_from(values)


@st.composite
def configs(draw):
    """Files that DeepSpeed itself would take, on `ranks` ranks."""
    ranks, micro, slots = (draw(st.integers(1, 4)) for _ in range(3))
    adam = {"lr": maybe([3e-4]), "betas": maybe([[0.8, 0.9]]), "weight_decay": maybe([0, 0.1])}
    warmup = {"warmup_num_steps": maybe([10]), "warmup_type": maybe(["linear"])}
    keys = {
        "train_batch_size": maybe([micro * slots * ranks]),
        "train_micro_batch_size_per_gpu": maybe([micro]),
        "gradient_accumulation_steps": maybe([slots]),
        "gradient_clipping": maybe([0, 0.3, 1.0]),
        draw(st.sampled_from(["fp16", "bf16", "bfloat16", "amp"])): st.fixed_dictionaries(
            {"enabled": maybe([True, False])}
        ),
        "zero_optimization": st.fixed_dictionaries({"stage": maybe([0, 1, 2, 3])}),
        "optimizer": st.fixed_dictionaries(
            {"type": st.just("Adam"), "params": st.fixed_dictionaries({}, optional=adam)}
        ),
        "scheduler": st.fixed_dictionaries(
            {
                "type": st.sampled_from(["WarmupLR", "WarmupDecayLR"]),
                "params": st.fixed_dictionaries({}, optional=warmup),
            }
        ),
    }
    return ranks, draw(st.fixed_dictionaries({}, optional=keys))


@given(configs(), st.sampled_from(["32", "16", "bf16"]), st.integers(1, 40))
def test_suggested_overrides_resolve_every_conflict(file, drawn, precision, batch):
    ranks, config = drawn
    overrides = [f"hardware.devices={ranks}", f"precision={precision}", f"train.batch_size={batch}"]
    try:
        plan = reconciled(file, config, *overrides)
    except Refusal as error:
        advice = re.search(r"Add these overrides: (.*)", str(error))[1]
        plan = reconciled(file, config, *overrides, *advice.split())
    result = plan.files["deepspeed.json"]
    for key, value in config.items():
        if isinstance(value, int | float):
            assert result[key] == value
    assert result["train_batch_size"] == plan.train.batch_size
    assert result["gradient_clipping"] == (plan.train.clip_norm or 0)
    assert result["fp16"]["enabled"] == (plan.choices["precision"] == "16")


@pytest.mark.parametrize(
    ("config", "phrases"),
    [
        ({"train_batch_size": 64}, ["is 64", "has 32", "train.batch_size=64"]),
        ({"gradient_clipping": 0.5}, ["is 0.5", "train.clip_norm=1.0", "train.clip_norm=0.5"]),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, ["precision=bf16"]),
        ({"gradient_cliping": 1}, ["Did you mean gradient_clipping?"]),
        ({"zero_optimization": {"stge": 1}}, ["zero_optimization.stge", "Did you mean stage?"]),
        ({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, ["optimizer=sgd optimizer.lr=0.1"]),
        ({"optimizer": {"type": "Lamb", "params": {"lr": 0.1}}}, ["no equivalent"]),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, ['change it to "cpu"']),
        ({"zero_optimization": {"zero_quantized_weights": True}}, ["would change the training"]),
        ({"zero_optimization": {"stage": 2}, "prescale_gradients": True}, ["work at stage 2"]),
        ('{"fp16": {}, "fp16": {}}', ["fp16 twice"]),
        ('{\n"fp16": {]', ["line 2"]),
        ({"zero_optimization": {"offload_param": {"device": "CPU"}}}, ["device", "CPU", "cpu"]),
        ("\n", ["is empty"]),
        ({"compile": {"disable": True}}, ["DeepSpeed rejects compile.disable"]),
        ({"tensorboard": {"enabled": "maybe"}}, ["DeepSpeed rejects tensorboard", "enabled"]),
        ('{"train_batch_size": SIZE, "fp16": {}}\n', ["line 1", "train_batch_size is SIZE"]),
        ('{"fp16": {}\n', ["line 1"]),
        ("[]", ["must be a mapping"]),
    ],
)
def test_invalid_config_is_refused_with_the_conflict_and_the_fix(file, config, phrases):
    with pytest.raises(Refusal) as caught:
        reconciled(file, config)
    assert [phrase for phrase in phrases if phrase not in str(caught.value)] == []

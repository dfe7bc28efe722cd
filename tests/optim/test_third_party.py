"""Third-party optimizers and schedulers behave as in plain PyTorch, or are refused."""

import json

import pytest
import torch
from schedulefree import AdamWScheduleFree

from launcher import Refusal, Unsupported
from launcher.base.errors import Failure
from tests import optimizers, recipes
from tests.hazards import using
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

STEPS = 8
COMMON = [
    f"train.steps={STEPS}",
    "train.batch_size=28",
    "train.clip_norm=null",
    "optimizer.lr=0.05",
]


class Grouped(recipes.Line):
    def __init__(self, settings: dict | None = None):
        super().__init__()
        self.settings = settings or {}

    def parameter_groups(self, model):
        matrices = {"params": [p for p in model.parameters() if p.ndim > 1]}
        return [
            matrices,
            {"params": [p for p in model.parameters() if p.ndim < 2], **self.settings},
        ]


def custom(kind):
    target = f"optimizer._target_={kind.__module__}.{kind.__name__}"
    return [*using(Grouped), "optimizer=custom", target, "scheduler=constant", *COMMON]


def train_plain(make_optimizer, after_step=lambda optimizer, step: None):
    recipe = Grouped()
    model = recipe.model()
    optimizer = make_optimizer(recipe.parameter_groups(model))
    getattr(optimizer, "train", lambda: None)()
    for step in range(1, STEPS + 1):
        recipe.loss(model, recipe.train_data().tensors)["loss"].backward()
        optimizer.step()
        model.zero_grad()
        after_step(optimizer, step)
    getattr(optimizer, "eval", lambda: None)()
    return model


def assert_close(run, model):
    assert update_error(run.weights, model.state_dict(), Grouped().model().state_dict()) < 1e-5
    loss = Grouped().loss(model, Grouped().eval_data().tensors)["loss"].item()
    assert run.record["metrics"]["eval_loss"] == pytest.approx(loss, rel=1e-5)


def format_of(run):
    return json.loads(
        (run.path / "checkpoints" / run.checkpoints[-1] / "manifest.json").read_text()
    )["format"]


@pytest.mark.matrix(
    but=["Wrapper-deepspeed", "Slowing", "Pair", "Nested", "AdamWScheduleFree-fsdp"]
)
@pytest.mark.parametrize(
    ("kind", "strategy", "stored_as"),
    [
        (optimizers.Wrapper, "ddp", 1),
        (optimizers.Wrapper, "fsdp", 1),
        (optimizers.Wrapper, "deepspeed", 1),
        (optimizers.Slowing, "ddp", 1),
        (optimizers.Pair, "ddp", 2),
        (optimizers.Nested, "ddp", 2),
        (AdamWScheduleFree, "ddp", 2),
        (AdamWScheduleFree, "fsdp", 2),
    ],
)
def test_optimizer_trains_evaluates_and_resumes_as_in_plain_pytorch(
    train, kind, strategy, stored_as
):
    arguments = [*custom(kind), f"strategy={strategy}", "optimizer.elementwise=true"]
    whole = train(*arguments, ranks=2)
    assert_close(whole, train_plain(lambda groups: kind(groups, lr=0.05)))
    stopped = train(*arguments, "train.eval_every=2", ranks=2, stop_after=5)
    assert 0 < stopped.step() < STEPS and format_of(stopped) == stored_as
    assert_identical(train(*arguments, ranks=2, resume=stopped).weights, whole.weights)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        (optimizers.Wrapper, "colossalai"),
        (AdamWScheduleFree, "colossalai"),
        (AdamWScheduleFree, "deepspeed"),
    ],
)
def test_optimizer_that_an_engine_would_break_is_refused(train, kind, strategy):
    with pytest.raises(Unsupported, match=f"cannot run {kind.__name__}"):
        train(*custom(kind), f"strategy={strategy}", "optimizer.elementwise=true")
    assert not train.last.checkpoints


@pytest.mark.parametrize(
    ("kind", "strategy", "message"),
    [
        (optimizers.Unsavable, "ddp", r"\['helpers'\]\[0\] is a object"),
        (optimizers.Nested, "fsdp", "not elementwise"),
    ],
)
def test_unsavable_optimizer_state_raises_after_the_first_update(train, kind, strategy, message):
    with pytest.raises(Failure, match=message):
        train(*custom(kind), f"strategy={strategy}", "optimizer.elementwise=true")
    assert train.last.column("step") == [1]


@pytest.mark.parametrize("scheduler", ["ours", "torch", "timm"])
def test_lr_scale_multiplies_whatever_the_schedule_gives(train, scheduler):
    chosen, factor = {
        "ours": (["scheduler=linear"], lambda step: 1 - step / STEPS),
        "torch": (
            ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.5"],
            lambda step: 0.5**step,
        ),
        "timm": (  # which would apply lr_scale itself
            [
                *("scheduler._target_=tests.optimizers.StepLRScheduler", "scheduler.decay_t=2"),
                *("scheduler.decay_rate=0.5", "scheduler.t_in_epochs=false"),
            ],
            lambda step: 0.5 ** (step // 2),
        ),
    }[scheduler]

    def set_rates(optimizer, step):
        for group, scale in zip(optimizer.param_groups, (1, 0.25), strict=True):
            group["lr"] = 0.05 * scale * factor(step)
        return optimizer

    arguments = [*using(Grouped), "optimizer=sgd", "scheduler=custom", *chosen, *COMMON]
    arguments.append("+recipe.settings={lr_scale:0.25}")
    run = train(*arguments, resume=train(*arguments, stop_after=3))
    assert_close(run, train_plain(lambda groups: set_rates(torch.optim.SGD(groups), 0), set_rates))


def test_unknown_parameter_group_setting_gets_a_notice(train):
    settings = ["+recipe.settings={weight_decy:0.1,name:biases,weight_decay:0}"]
    (notice,) = train(*using(Grouped), *COMMON, *settings).record["notices"]
    assert notice.startswith("AdamW has no setting weight_decy,")


def test_scheduler_is_checked_against_the_real_groups(train):
    cycle = ["scheduler=custom", "scheduler._target_=torch.optim.lr_scheduler.OneCycleLR"]
    arguments = [*using(Grouped), *COMMON, *cycle, f"scheduler.total_steps={STEPS}"]
    assert train(*arguments, "scheduler.max_lr=[0.1,0.01]").column("lr")[0] == pytest.approx(0.004)
    with pytest.raises(Refusal, match="OneCycleLR rejects"):
        train(*arguments, "scheduler.max_lr=[0.1,0.01,0.2]")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["CosineLRScheduler", "scheduler.t_initial=8"], "t_in_epochs=false"),
        (["PlateauLRScheduler"], "follows a metric"),
    ],
)
def test_timm_scheduler_that_does_not_follow_updates_is_refused(train, overrides, message):
    target = f"scheduler._target_=tests.optimizers.{overrides[0]}"
    with pytest.raises(Refusal, match=message):
        train("recipe=line", "scheduler=custom", target, *overrides[1:])

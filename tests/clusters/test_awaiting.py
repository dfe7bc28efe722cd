"""`cluster.after` on this machine, and the sizes of `hardware.min_nodes`."""

import signal

import pytest

from launcher.base.errors import Refusal, Unsupported
from launcher.strategies import DDP
from tests.faults import UnluckyLine
from tests.hazards import using
from tests.support.command import wait_until
from tests.support.ranks import plan_for

LINE = [*using(UnluckyLine), "train.steps=200", "+recipe.slow_from=1"]
DRY = ["recipe=line", "cluster=slurm", "dry_run=true", "hardware=cpu"]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_local_runs_wait_for_an_earlier_one_or_are_cancelled_with_it(cli):
    cli.write("hold", "")
    first = cli.start(*LINE, "hydra.run.dir=first")
    wait_until(lambda: cli.run("first").step())
    later = ["checkpoint.load=first", "train.steps=205", "cluster.after=first"]
    second = cli.start(*later, "hydra.run.dir=second")
    wait_until(lambda: "waiting for first" in second.printed())
    first.signal(signal.SIGTERM)
    assert "first is stopped" in second.wait().expect(75).out
    assert cli.run("second").record["state"] == "cancelled"
    first.wait()

    first = cli.start("resume", "first")
    wait_until(lambda: cli.run("first").record["state"] == "running")
    second = cli.start("resume", "second")
    wait_until(lambda: "waiting for first" in second.printed())
    (cli.folder / "hold").unlink()
    second.wait().expect(0)
    assert cli.run("second").record["first_step"] == 200
    cli("cluster.after=none_such").refused("none_such does not exist")


def test_range_without_a_usable_size_is_refused():
    fixed = [*DRY, "strategy=deepspeed", "hardware.nodes=4", "train.micro_batch_size=8"]
    fixed.append("strategy.config={gradient_accumulation_steps:1}")
    with pytest.raises(Refusal, match="offers no size"):
        plan_for(*fixed, "hardware.min_nodes=2")
    with pytest.raises(Refusal, match="is more than"):
        plan_for(*DRY, "hardware.min_nodes=2")


def test_each_size_has_its_own_engine_config_and_the_same_batch():
    plan = plan_for(*DRY, "strategy=deepspeed", "hardware.nodes=4", "hardware.min_nodes=1")
    for count in plan.node_counts:
        sized = plan.on_nodes(count)
        share = sized.settings.strategy.config["train_micro_batch_size_per_gpu"]
        assert (sized.world_size, sized.train.batch_size, share) == (count, 32, -(-32 // count))


class EvenOnly(DDP):
    def check(self, plan):
        if plan.world_size % 2:
            raise Unsupported("it pairs its ranks.")


def test_sizes_that_a_strategy_cannot_use_are_left_out():
    strategy = f"strategy._target_={__name__}.EvenOnly"
    plan = plan_for(*DRY, strategy, "hardware.nodes=6", "hardware.min_nodes=1")
    assert plan.node_counts == [6, 4, 2] and "will not run on 1, 3, 5" in plan.notices[-1]

import time
from contextlib import suppress

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.loggers import Logger
from tests.hazards import using
from tests.recipes import Line

CRASHING = ["recipe=eventful", "+recipe.event=raise", "+recipe.at=6", "checkpoint.every=3"]
SHORT = ["train.steps=8", "train.log_every=1"]


def test_tensorboard_shows_each_step_once_after_a_crash(cli):
    run = cli.train("run", *CRASHING, *SHORT, "logger=tensorboard", status=1)
    cli("resume", "run", "recipe.event=null").expect(0)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))
    assert [event.value for event in events.Scalars("loss_scale")] == [1] * 8


@pytest.mark.slow
def test_wandb_continues_the_same_run(cli, tmp_path):
    home = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    arguments = [*CRASHING, *SHORT, "logger=wandb", "logger.mode=offline"]
    run = cli.train("run", *arguments, status=1, **home)
    cli("resume", "run", "recipe.event=null", **home).expect(0)
    files = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {file.stem for file in files} == {f"run-{(run.path / 'wandb-id.txt').read_text()}"}
    assert b"eval_loss" in files[-1].read_bytes() and run.record["notices"] == []


class Signalled(Line):
    """As SLURM does, it sends SIGTERM to every process. It fails when it is resumed."""

    def loss(self, model, batch):
        assert self.step < 7
        if self.step == 4:
            for process in (*psutil.Process().children(recursive=True), psutil.Process()):
                with suppress(psutil.NoSuchProcess):  # wandb's short-lived helpers
                    process.terminate()
            time.sleep(1)
        return super().loss(model, batch)


def records_in(file):
    """Each record of an offline run, which is a log of blocks with checksums."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = file.read_bytes(), 7
    while place + 7 < len(data):
        size = int.from_bytes(data[place + 4 : place + 6], "little")
        yield Record.FromString(data[place + 7 : (place := place + 7 + size)])


@pytest.mark.slow
@pytest.mark.cpu_only
def test_wandb_gets_the_last_rows_the_project_and_the_failure(cli, tmp_path):
    home = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "WANDB_PROJECT": "mine"}
    arguments = [*using(Signalled), *SHORT, "logger=wandb", "logger.mode=offline"]
    run = cli.train("run", *arguments, status=75, **home)
    cli("resume", "run", **home).expect(1)
    *_, stopped, failed = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    records = [*records_in(stopped), *records_in(failed)]
    items = (item for record in records for item in record.history.item)
    steps = [float(item.value_json) for item in items if [*item.nested_key] == ["step"]]
    assert steps == [1, 2, 3, 4, 5, 6]
    assert {record.run.project for record in records if record.HasField("run")} == {"mine"}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 1]


class Broken(Logger):
    def log(self, row):
        raise ConnectionError("the service is down")


def test_loggers_failure_does_not_end_training(train):
    run = train("recipe=line", *SHORT, f"logger._target_={__name__}.Broken")
    assert run.record["state"] == "completed" and len(run.column("loss")) == 8
    assert "the service is down" in run.record["notices"][0]


class Noting(Logger):
    def open(self, folder, config, step):
        self.file = folder / "told.txt"

    def end(self, state):
        with self.file.open("a") as file:
            print(state, file=file)


class FailingExport(Line):
    def export(self, model, folder):
        raise ValueError("in the export")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("overrides", "status", "told"),
    [
        (["recipe=line"], 0, "completed"),
        (using(FailingExport), 1, "failed"),
        (["recipe=eventful", "+recipe.event=SIGTERM"], 75, "stopped"),
        (["recipe=eventful", "+recipe.event=SIGKILL"], 1, "failed"),
        (
            ["recipe=eventful", "+recipe.event=raise", "+recipe.rank=1", "hardware.devices=2"],
            1,
            "failed",
        ),
    ],
)
def test_each_logger_is_told_how_the_run_ended_although_another_has_failed(
    cli, overrides, status, told
):
    for kind in (Broken, Noting):
        cli.write(f"conf/logger/{kind.__name__}.yaml", f"_target_: {__name__}.{kind.__name__}")
    cli.write("conf/experiment/both.yaml", "defaults:\n- override /logger: [Broken, Noting]")
    run = cli.train("run", "experiment=both", *SHORT, *overrides, status=status)
    assert set((run.path / "told.txt").read_text().split()) == {told}


@pytest.mark.cpu_only
def test_mistakes_in_a_list_of_loggers_are_refused(cli):
    cli("logger=[tensorboard,wanb]").refused("Did you mean logger=wandb?")
    cli("logger=[tensorboard,wandb]", "logger.project=x").refused("logger.wandb.project")

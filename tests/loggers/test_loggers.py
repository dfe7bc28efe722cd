from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.loggers import Logger

CRASHING = ["recipe=eventful", "+recipe.event=raise", "+recipe.at=6", "checkpoint.every=3"]
SHORT = ["train.steps=8", "train.log_every=1"]


def test_tensorboard_shows_each_step_once_after_a_crash(cli):
    run = cli.train("run", *CRASHING, *SHORT, "logger=tensorboard", status=1)
    cli("resume", "run", "recipe.event=null").expect(0)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))
    assert [event.value for event in events.Scalars("loss_scale")] == [1] * 8


def test_wandb_continues_the_same_run(cli, tmp_path):
    home = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    arguments = [*CRASHING, *SHORT, "logger=wandb", "logger.mode=offline"]
    run = cli.train("run", *arguments, status=1, **home)
    cli("resume", "run", "recipe.event=null", **home).expect(0)
    files = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {file.stem for file in files} == {f"run-{(run.path / 'wandb-id.txt').read_text()}"}
    assert b"eval_loss" in files[-1].read_bytes() and run.record["notices"] == []


class Broken(Logger):
    def log(self, row):
        raise ConnectionError("the service is down")


def test_a_loggers_failure_does_not_end_training(train):
    run = train("recipe=line", *SHORT, f"logger._target_={__name__}.Broken")
    assert run.record["state"] == "completed" and len(run.column("loss")) == 8
    assert "the service is down" in run.record["notices"][0]

"""The order of events that a pack's tasks on a real SLURM reach only by chance."""

from unittest.mock import patch

from launcher.base.errors import Exit
from launcher.clusters.slurm import task
from launcher.records.record import Record
from launcher.records.stored import save_plan
from tests.support.ranks import plan_for


class Outpaced:
    """The supervisor of a run that the first task has already taken out of the pack."""

    def __init__(self, plan):
        plan.run.update(state="failed", submission=None)
        self.status = None

    def poll(self):
        return self.status

    def kill(self):
        self.status = Exit.FAILED


class Healthy:
    """The supervisor of a run that completes once its sibling has been ended."""

    def __init__(self, plan, sibling):
        self.run, self.sibling = plan.run, sibling

    def poll(self):
        if self.sibling.status is None:
            return None
        self.run.update(state="completed")
        return Exit.OK


def test_task_outlives_a_run_that_has_left_its_pack(tmp_path, monkeypatch):
    variables = {"JOB_ID": 7, "PROCID": 1, "LOCALID": 1, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    folders = [tmp_path / name for name in "01"]
    for folder in folders:
        plan = plan_for("recipe=line", "hardware=cpu", "hardware.devices=2", folder=folder)
        plan.run.create(Record(state="running", submission="pack", attempt="7.0.0"))
        save_plan(plan)
    supervisors = []

    def supervise(plan, *_):
        supervisors.append(Healthy(plan, supervisors[0]) if supervisors else Outpaced(plan))
        return supervisors[-1]

    with (
        patch.object(task, "Supervisor", supervise),
        patch.object(task.signals, "install_handlers", return_value=[]),
    ):
        assert task._Task(folders, tmp_path / "pack.json").run() == Exit.OK
    assert supervisors[1].run.load().state == "completed"

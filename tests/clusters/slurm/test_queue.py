import subprocess

from launcher.clusters.slurm import queue


def test_sacct_row_expands_to_each_of_its_array_tasks(monkeypatch):
    rows = "7_[0-1,4-8:4%3]|CANCELLED by 0\n7_2|FAILED\n"
    monkeypatch.setattr(queue, "ask", lambda *_, **__: subprocess.CompletedProcess([], 0, rows))
    states = {name: job.state for name, job in queue.in_history(["7_0"], None).items()}
    assert states == {**dict.fromkeys(["7_0", "7_1", "7_4", "7_8"], "CANCELLED"), "7_2": "FAILED"}

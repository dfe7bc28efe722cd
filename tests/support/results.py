import json

import torch
from safetensors.torch import load_file


class Run:
    """A run's folder, read as a user's script would read it."""

    def __init__(self, path):
        self.path = path

    @property
    def record(self):
        return json.loads((self.path / "run.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def weights(self):
        return {name: t.clone() for name, t in load_file(self.path / "model.safetensors").items()}

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.path / "checkpoints").glob("step-*"))

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    def log(self, rank=0):
        return (self.path / "logs" / f"rank-{rank}.log").read_text()

    def step(self):
        return self.record["step"] if (self.path / "run.json").exists() else 0


def update_error(got, expected, initial):
    """The relative L2 error of the total update, over the weights named in `initial`."""
    wrong = sum((got[n].double() - expected[n].double()).square().sum() for n in initial)
    moved = sum((expected[n].double() - initial[n].double()).square().sum() for n in initial)
    return (wrong / moved).sqrt().item()


def assert_identical(got, expected):
    assert got.keys() == expected.keys()
    assert [name for name in got if not torch.equal(got[name], expected[name])] == []

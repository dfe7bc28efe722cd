"""`predict`: a row for each held-out sample, in order, however they are split."""

import json
import tracemalloc
from typing import NamedTuple

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import launcher
from launcher import Recipe
from launcher.training.evaluation import prediction_file
from launcher.training.evaluation.inference import Prediction
from tests.recipes import randomise
from tests.support.cells import engines, over


class Named(Recipe):
    def __init__(self, fails=False):
        self.fails = fails

    def model(self):
        return randomise(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2)))

    def train_data(self):
        return [{"x": torch.tensor([n / 4, 1.0]), "name": f"=é\n{n}"} for n in range(11)]

    def eval_data(self):
        return {"all": self.train_data(), "few": self.train_data()[:1]}

    def loss(self, model, batch):
        return model(batch["x"]).square().mean()

    def predict(self, model, batch):
        assert not (self.fails and "=é\n9" in batch["name"]), "a bad sample"
        return {"name": batch["name"], "logits": model(batch["x"])}


JOB = ["recipe=line", f"recipe._target_={__name__}.Named", "train.steps=4", "train.batch_size=5"]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.matrix(but=["fsdp*x3-cpu", "deepspeed3*x2-cuda"])
@over(ranks=[2, 3], keep=engines("32"))
def test_each_sample_is_written_once_and_in_order(cli, cell, ranks):
    run = cli.train("run", *JOB, "checkpoint.keep_every=2")
    how = [*cell.overrides(), f"hardware.devices={ranks}", "train.micro_batch_size=1"]
    done = cli("predict", "run", "--to", "out/p.jsonl", "--checkpoint", "2", *how).expect(0)
    rows, data = read(cli.folder / "out/p.jsonl"), Named().train_data()
    assert "predictions: out/p.jsonl" in done.out
    places = [("all", n) for n in range(11)] + [("few", 0)]
    assert [(row["set"], row["index"]) for row in rows] == places
    assert [row["name"] for row in rows] == [data[n]["name"] for _, n in places]
    model = launcher.Run(run.path).model(checkpoint=2)
    expected = model(torch.stack([data[n]["x"] for _, n in places]))
    torch.testing.assert_close(torch.tensor([row["logits"] for row in rows]), expected)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_parquet_has_the_same_rows_and_no_fault_leaves_a_file(cli):
    cli.train("run", *JOB)
    for name in ("p.jsonl", "p.parquet"):
        cli("predict", "--to", name, "run").expect(0)
    table = pandas.read_parquet(cli.folder / "p.parquet")
    assert json.loads(table.to_json(orient="records", double_precision=15)) == [
        row | {"logits": pytest.approx(row["logits"])} for row in read(cli.folder / "p.jsonl")
    ]
    cli("predict", "run", "--to", "p.jsonl").refused("exists")
    cli("predict", "run", "--to", "p.csv").refused(".jsonl or .parquet")
    cli("predict", "recipe=tangle", "recipe._target_=tests.recipes.Line", "--to", "q.jsonl").expect(
        2
    )
    failed = cli("predict", "run", "--to", "q.jsonl", "+recipe.fails=true", "hardware.devices=2")
    assert "a bad sample" in failed.expect(1).err and not (cli.folder / "q.jsonl").exists()


class Pair(NamedTuple):
    guess: torch.Tensor
    text: list


FORMS = {
    "tensor": (lambda ns: torch.tensor(ns), lambda n: {"prediction": n}),
    "array": (lambda ns: np.array(ns), lambda n: {"prediction": n}),
    "tuple": (lambda ns: (torch.tensor(ns),) * 2, lambda n: {"prediction": [n, n]}),
    "dicts": (lambda ns: [{"n": n} for n in ns], lambda n: {"n": n}),
    "ragged": (lambda ns: [torch.ones(n % 4) for n in ns], lambda n: {"prediction": [1] * (n % 4)}),
    "named": (
        lambda ns: Pair(torch.tensor(ns) / 0, list(map(str, ns))),
        lambda n: {"guess": None, "text": str(n)},
    ),
}


@given(st.lists(st.integers(1, 4), min_size=2, max_size=9), st.sampled_from(list(FORMS)))
def test_rows_do_not_depend_on_the_micro_batches_or_on_the_chunks(tmp_path_factory, sizes, form):
    path, (make, row) = tmp_path_factory.mktemp("rows") / "p.jsonl", FORMS[form]
    parts = [part.tolist() for part in torch.arange(sum(sizes)).split(sizes)]
    with prediction_file.writing_predictions(path) as file:
        for number, part in enumerate(parts):
            file.add("", [Prediction(part[0], len(part), make(part))])
            if number % 2:
                file.flush()
        file.flush()
    assert read(path) == [{"index": n, **row(n)} for n in range(sum(sizes))]


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet"])
def test_predictions_are_not_all_held_in_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(prediction_file, "_MOST_SAMPLES", 100)

    def peak(batches):
        with prediction_file.writing_predictions(tmp_path / f"{batches}{name}") as file:
            tracemalloc.start()
            for _ in range(batches):
                file.add("", [Prediction(0, 50, [f"{n:999}" for n in range(50)])])
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    assert peak(100) < 2 * peak(10) + 1e6

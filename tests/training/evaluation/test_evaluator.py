"""Named sets, predictions that are not rectangular, and what a recipe logs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset

from launcher import context
from launcher.base.errors import Failure
from launcher.base.notices import collecting
from launcher.training.evaluation.predictions import join
from tests.research import Research


class Several(Research):
    def eval_data(self):
        return {"few": Subset(self.train_data(), range(3)), "all": self.train_data()}

    def loss(self, model, batch):
        if model.training:
            context.log_text(
                "../where", f"<{context.step}/{context.total_steps} in {context.epoch}>"
            )
        return {"loss": super().loss(model, batch), "index": batch[2].float().mean()}

    def predict(self, model, batch):
        numbers = batch[2].tolist()
        return {"text": [f"no. {n}" for n in numbers], "runs": [torch.arange(n) for n in numbers]}

    def score(self, predictions):
        count = {"few": 3, "all": 23}[context.eval_set]
        assert predictions["text"] == [f"no. {n}" for n in range(count)]
        context.log_image("bar", torch.linspace(0, 1, 6).view(1, 1, 6).expand(3, 2, 6))
        return {"length": sum(map(len, predictions["runs"]))}


SEVERAL = ["recipe=line", f"recipe._target_={__name__}.Several", "train.batch_size=7"]


def test_each_set_has_its_metrics_and_its_predictions_whole(train):
    run = train(*SEVERAL, "train.steps=2", "train.micro_batch_size=2", "strategy=fsdp", ranks=3)
    row = run.rows[-1]
    assert row["eval_loss"] == row["eval_few_loss"] != row["eval_all_loss"]
    found = [
        row[f"eval_{name}_{metric}"] for name in ("few", "all") for metric in ("index", "length")
    ]
    assert found == pytest.approx([1, 3, 11, 253])


def test_texts_and_images_reach_the_folder_the_report_and_the_logger_once(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    several = ["hardware.devices=2", "train.micro_batch_size=2", "logger=tensorboard"]
    run = cli.train("run", *SEVERAL, "train.epochs=2", *several)
    texts = [path.read_text() for path in sorted(run.path.glob("media/*where/*.txt"))]
    assert texts == [f"<{step}/8 in {(step - 1) // 4}>" for step in range(1, 9)]
    with Image.open(run.path / "media/few%2Fbar/step-000008.png") as image:
        assert [image.getpixel((x, 1)) for x in (0, 5)] == [(0, 0, 0), (255, 255, 255)]
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Images("all/bar")] == [8]
    assert len(events.Tensors("../where/text_summary")) == 8
    cli("report", "run").expect(0)
    page = (run.path / "report.html").read_text()
    assert "&lt;8/8 in 1&gt;" in page and page.count('<img src="data:image/png') == 2


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=4))
def test_a_list_is_by_sample_unless_it_could_be_columns_and_then_that_is_said(lengths):
    parts = [[torch.ones(length) for length in part] for part in lengths]
    with collecting([]) as notices:
        joined = join(parts, list(map(len, parts)))
    is_square = len({*map(len, lengths), *(n for part in lengths for n in part)}) == 1
    assert bool(notices) == is_square
    assert is_square or list(map(len, joined)) == [n for part in lengths for n in part]


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_lists_of_texts_are_by_sample_or_named_whatever_the_micro_batches(sizes, width):
    texts = [f"text {number}" for number in range(width)]
    as_dicts = join([[{"texts": texts}] * size for size in sizes], sizes)
    assert as_dicts == [{"texts": texts}] * sum(sizes)
    if set(sizes) == {width} != {1}:
        with pytest.raises(Failure, match="a column or a sample"):
            join([[texts] * size for size in sizes], sizes)
    else:
        assert join([[texts] * size for size in sizes], sizes) == [texts] * sum(sizes)


def test_columns_stay_columns_and_collated_strings_are_chained():
    parts = [([torch.ones(n), torch.zeros(n, 2)], ("a",) * n) for n in (2, 1)]
    (ones, zeros), names = join(parts, [2, 1])
    assert (ones.shape, zeros.shape, names) == ((3,), (3, 2), ["a"] * 3)


@pytest.mark.parametrize("wrong", ["text", ["one"], {"mean": torch.zeros(())}, None])
def test_what_has_no_item_for_each_sample_is_named(wrong):
    with pytest.raises(Failure, match="one row per sample"):
        join([wrong], [2])

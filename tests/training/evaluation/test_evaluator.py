"""Several evaluation sets, with predictions that are not rectangular."""

import pytest
import torch
from torch.utils.data import Subset

from launcher import context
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


@pytest.mark.gpu_too
def test_each_evaluation_set_gets_its_own_metrics_and_all_its_predictions(train):
    run = train(*SEVERAL, "train.steps=2", "train.micro_batch_size=2", "strategy=fsdp", ranks=3)
    row = run.rows[-1]
    assert row["eval_loss"] == row["eval_few_loss"] != row["eval_all_loss"]
    found = [
        row[f"eval_{name}_{metric}"] for name in ("few", "all") for metric in ("index", "length")
    ]
    assert found == pytest.approx([1, 3, 11, 253])

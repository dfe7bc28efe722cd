import pytest

from launcher import after_step
from tests.hazards import Hazard, using
from tests.training.checkpointing.test_recipe_state import SHORT


class PutBack(Hazard):
    @after_step("gain")
    def undo(self, model):
        model.gain.copy_(Hazard().model().gain)


@pytest.mark.parametrize("strategy", ["ddp", "colossalai"])
def test_parameter_that_never_changes_gets_a_warning(train, strategy):
    job = [*SHORT, "train.steps=11", f"strategy={strategy}"]
    (notice,) = train(*using(PutBack), *job, ranks=2).record["notices"]
    assert notice.startswith("warning: gain has had a gradient and a learning rate above zero")
    assert train(*using(Hazard), *job, "optimizer.lr=0", ranks=2).record["notices"] == []

"""What `make test-floor` adds to the contract suite. It holds on any supported torch."""

import pytest
import torch

from launcher.base.errors import Unsupported
from tests.support.ranks import plan_for

pytestmark = pytest.mark.slow


@pytest.mark.matrix
def test_colossalai_trains_from_a_new_interpreter(cli):
    arguments = ["strategy=colossalai", "precision=16", "train.steps=8", "hydra.run.dir=run"]
    cli.fresh(*arguments, "recipe.eval_characters=1000").expect(0)
    losses = cli.run("run").column("loss")
    assert losses[-1] < losses[0] and cli.run("run").record["compute_dtype"] == "float16"


def test_fsdp_is_accepted_or_asks_for_a_newer_torch():
    if torch.__version__ >= "2.8":
        assert plan_for("strategy=fsdp").choices["strategy"] == "fsdp"
    else:
        with pytest.raises(Unsupported, match=r"needs torch>=2\.8"):
            plan_for("strategy=fsdp")

"""Every rank must see one and the same data set."""

import os
import random
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from launcher import Recipe, Refusal
from launcher.base.errors import Failure
from launcher.data.checksums import sample_checksum
from tests.hazards import using
from tests.recipes import Line

pytestmark = pytest.mark.slow

SIZE = 16


def rank():
    return int(os.environ["RANK"])


class Stream(IterableDataset):
    def __init__(self, order):
        self.order, self.epoch = order, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ORDERS[self.order](self.epoch))


class Indexed(Dataset):
    __init__, set_epoch = Stream.__init__, Stream.set_epoch

    def __len__(self):
        return len(ORDERS[self.order](0))

    def __getitem__(self, index):
        return ORDERS[self.order](self.epoch)[index]


ORDERS = {
    "by_epoch": lambda epoch: random.Random(epoch).sample(range(SIZE), SIZE),
    "by_rank": lambda epoch: range(rank(), SIZE, 2),
    "unseeded": lambda epoch: random.SystemRandom().sample(range(10**6), SIZE),
    "later": lambda epoch: [*range(12), *range(12 + rank(), SIZE + rank())],
}


class Ids(Recipe):
    """Its loss says which ids it saw: it is the mean of their squares."""

    def __init__(self, order, kind="stream", held_out=None):
        self.order, self.kind, self.held_out = order, kind, held_out

    def model(self):
        return torch.nn.Linear(1, 1)

    def train_data(self):
        return Stream(self.order) if self.kind == "stream" else ConcatDataset([Indexed(self.order)])

    def eval_data(self):
        return self.held_out and Stream(self.held_out)

    def loss(self, model, ids):
        return ids.float().square().mean() + 0 * model(torch.ones(1, device=ids.device)).sum()


IDS = [*using(Ids), "train.batch_size=4", "train.steps=8", "train.shuffle=false"]


def losses(ids):
    return torch.tensor(ids).float().square().view(-1, 4).mean(1).tolist()


@pytest.mark.parametrize(("kind", "workers"), [("stream", 0), ("stream", 1), ("indexed", 2)])
def test_set_epoch_is_called_on_the_data_set(train, kind, workers):
    arguments = [*IDS, "+recipe.order=by_epoch", f"+recipe.kind={kind}", f"train.workers={workers}"]
    run = train(*arguments, ranks=2, resume=train(*arguments, ranks=2, stop_after=5))
    assert run.column("loss") == losses(ORDERS["by_epoch"](0) + ORDERS["by_epoch"](1))


@pytest.mark.parametrize("order", ["by_rank", "unseeded", "later"])
def test_training_stream_that_differs_between_ranks_raises(train, order):
    with pytest.raises(Failure, match="gives each rank a different stream"):
        train(*IDS, f"+recipe.order={order}", ranks=2)


def test_evaluation_stream_or_indexed_data_that_differs_between_ranks_raises(train):
    with pytest.raises(Failure, match="gives each rank a different stream"):
        train(*IDS, "+recipe.order=by_epoch", "+recipe.held_out=by_rank", ranks=2)
    with pytest.raises(Refusal, match=r"train_data\(\) gives each rank a different data set"):
        train(*IDS, "+recipe.order=by_rank", "+recipe.kind=indexed", ranks=2)


class Reshuffled(Ids):
    class Data(list):
        def set_epoch(self, epoch):
            self.shuffle(self)

    def train_data(self):
        data = self.Data(range(16))
        data.shuffle = random.shuffle if self.order == "seeded" else random.Random().shuffle
        return data


def test_shuffle_in_set_epoch_is_the_same_on_all_ranks_or_raises(train):
    arguments = [*IDS, using(Reshuffled)[1]]
    one, two = (train(*arguments, "+recipe.order=seeded", ranks=ranks) for ranks in (1, 2))
    assert one.column("loss") == two.column("loss")
    with pytest.raises(Failure, match="gives each rank a different stream"):
        train(*arguments, "+recipe.order=unseeded", ranks=2)


def test_indexed_data_set_with_randomness_of_its_own_gets_a_notice(train):
    run = train(*IDS, "+recipe.order=unseeded", "+recipe.kind=indexed", ranks=2)
    assert "randomness of their own" in run.record["notices"][0]


SEEKING = """
import time
from tests.data.test_sources import Ids

def opened():
    return open(__file__, "rb", buffering=0)

class Positions:
    def __init__(self, file):
        self.file = file
    def __len__(self):
        return 16
    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.01)
        return self.file.tell()

class Seeking(Ids):
    def train_data(self):
        return Positions(FILE or opened())
"""


@pytest.mark.parametrize(
    ("file", "sharing"), [("opened()", "hardware.devices=2"), ("None", "train.workers=2")]
)
def test_forked_processes_share_no_open_file(cli, file, sharing):
    cli.write("seeking.py", f"{SEEKING}\nFILE = {file}")
    recipe = ["recipe._target_=seeking.Seeking", "+recipe.order=none", "train.log_every=1"]
    assert cli.train("run", *IDS, *recipe, sharing).column("loss") == losses(2 * [*range(SIZE)])


SAMPLES = st.recursive(
    st.integers(0, 9) | st.text("ab", max_size=2) | st.lists(st.floats(0, 1)).map(torch.tensor),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)


@given(SAMPLES, st.integers(0, 9))
def test_fingerprint_follows_the_values_and_not_the_objects(sample, number):
    def wrapped(value):
        return {"sample": sample, "id": torch.tensor([0, value]).numpy(), "handle": object()}

    assert sample_checksum(wrapped(number)) == sample_checksum(
        dict(reversed(wrapped(number).items()))
    )
    assert sample_checksum(wrapped(number)) != sample_checksum(wrapped(number + 1))


THREADED = """
import queue, threading
from tests.data.test_sources import Ids

ASKED, ANSWERED = queue.Queue(), queue.Queue()
serve = lambda: [ANSWERED.put(batch) for batch in iter(ASKED.get, None)]
threading.Thread(target=serve, daemon=True).start()

class Asking(Ids):
    def collate(self, samples):
        ASKED.put(super().collate(samples))
        return ANSWERED.get(timeout=30)
"""


def test_thread_that_an_import_starts_runs_on_the_rank(cli):
    cli.write("threaded.py", THREADED)
    recipe = ["recipe._target_=threaded.Asking", "+recipe.order=by_epoch", "train.steps=1"]
    assert cli.train("run", *IDS, *recipe).column("loss") == losses(ORDERS["by_epoch"](0))[:1]


def test_resume_of_a_finished_run_works_with_a_stream_that_needs_set_epoch(train):
    arguments = [*IDS, "+recipe.order=by_epoch", "train.epochs=2"]
    assert train(*arguments, resume=train(*arguments)).record["state"] == "completed"


class Exiting(Line):
    def collate(self, samples):
        if self.step == 4:
            sys.exit("no more")
        return super().collate(samples)


def test_sys_exit_in_data_loading_loses_no_step(train):
    with pytest.raises(Failure, match=r"sys\.exit\('no more'\)"):
        train("recipe=line", f"recipe._target_={__name__}.Exiting")
    assert train.last.checkpoints == ["step-000003"]

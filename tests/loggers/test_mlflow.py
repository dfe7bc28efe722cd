"""`logger=mlflow`, against a real tracking server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import Request, urlopen

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import context
from tests.hazards import using
from tests.recipes import Line
from tests.support.command import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]

SHORT = ["train.steps=8", "train.log_every=1"]


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with (folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--host=127.0.0.1", "--backend-store-uri=sqlite:///mlflow.db"],
                cwd=folder,
                env=os.environ | quiet,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_up(self):
        assert self.process.poll() is None
        time.sleep(0.2)
        with suppress(OSError), urlopen(f"{self.uri}/health"):
            return True
        return False

    def ask(self, path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urlopen(Request(f"{self.uri}/api/2.0/mlflow/{path}", data, headers)) as answer:
            return json.load(answer)

    def runs(self, experiment):
        found = self.ask(f"experiments/get-by-name?experiment_name={experiment}")["experiment"]
        return self.ask("runs/search", {"experiment_ids": [found["experiment_id"]]})["runs"]

    def history(self, run, metric):
        query = f"run_id={run['info']['run_id']}&metric_key={metric}&max_results=1000"
        rows = self.ask(f"metrics/get-history?{query}")["metrics"]
        return sorted((int(row["step"]), row["value"]) for row in rows)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    try:
        wait_until(server.is_up, "the server")
        yield server
    finally:
        os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


class Killed(Line):
    """The first time, it dies at step 6, once the server has the steps after its checkpoint."""

    def loss(self, model, batch):
        context.log_text("notes/one", "a text")
        if self.step == 6 and not (mark := context.folder / "killed").exists():
            mark.touch()
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGKILL)
        loss = super().loss(model, batch)["loss"]
        return {"loss": loss, "top@1 (%)": loss}


def pairs(run, kind):
    return {each["key"]: each["value"] for each in run["data"][kind]}


def test_killed_run_is_marked_failed_and_its_resume_continues_it_in_both_loggers(cli, server):
    loggers = ["logger=[tensorboard,mlflow]", "logger.mlflow.experiment=both"]
    loggers += ["logger.mlflow.tracking_uri=${oc.env:URI}"]
    dying = [*using(Killed), *SHORT, "checkpoint.every=3", "cluster.max_restarts=0"]
    own = cli.train("run", *dying, *loggers, status=1, URI=server.uri)
    (run,) = server.runs("both")
    assert run["info"]["status"] == "FAILED" and len(server.history(run, "loss")) == 5

    cli("resume", "run", "train.workers=1").expect(0)
    (run,) = server.runs("both")
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "run")
    losses = list(enumerate(own.column("loss"), start=1))
    assert server.history(run, "loss") == server.history(run, "top_1%20___") == losses
    assert server.history(run, "eval_loss") == [(8, *own.column("eval_loss"))]
    params, tags = pairs(run, "params"), pairs(run, "tags")
    assert (params["train.workers"], tags["resumed.train.workers"]) == ("0", "1")
    assert params["logger.mlflow.tracking_uri"] == "${oc.env:URI}" and own.record["notices"] == []
    files = server.ask(f"artifacts/list?run_id={run['info']['run_id']}&path=media/notes/one")
    assert len(files["files"]) >= 8
    events = EventAccumulator(str(own.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))


class Waking(Line):
    """The server answers again only once this has trained."""

    def export(self, model, folder):
        (folder / "trained").touch()


@pytest.mark.matrix
def test_training_does_not_wait_for_a_server_that_hangs(cli, server):
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        arguments = [*using(Waking), *SHORT, "logger=mlflow", "logger.experiment=slow"]
        command = cli.start(*arguments, "hydra.run.dir=run", MLFLOW_TRACKING_URI=server.uri)
        wait_until((cli.folder / "run/trained").exists)
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)
    command.wait().expect(0)
    (run,) = server.runs("slow")
    assert run["info"]["status"] == "FINISHED" and len(server.history(run, "loss")) == 8


@pytest.mark.matrix
def test_rows_that_a_server_has_missed_are_sent_by_the_next_resume(cli, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"MLFLOW_TRACKING_URI": f"http://me:s3cr3t@127.0.0.1:{closed.getsockname()[1]}"}
        own = cli.train(
            "run", "recipe=line", *SHORT, "logger=mlflow", "logger.experiment=late", **down
        )
    assert "logger=mlflow failed" in own.record["notices"][-1]
    assert "s3cr3t" not in own.log() + str(own.record)
    cli("resume", "run", "train.steps=9", MLFLOW_TRACKING_URI=server.uri).expect(0)
    (run,) = server.runs("late")
    assert server.history(run, "loss") == list(enumerate(own.column("loss"), start=1))


def test_missing_server_is_refused_before_training(cli):
    cli("recipe=line", "logger=mlflow").refused("MLFLOW_TRACKING_URI")

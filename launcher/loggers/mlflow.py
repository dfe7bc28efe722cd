"""`logger=mlflow`: sends a run's settings, metrics, texts and images to an MLflow server."""

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from launcher.base.errors import Failure, Refusal
from launcher.base.files import write_text
from launcher.base.libraries import require
from launcher.base.notices import notice
from launcher.base.secrets import hide
from launcher.loggers.base import Logger
from launcher.records.metrics import Row, read_rows
from launcher.records.plan import leaves
from launcher.records.roles import decides_training

_FINISH_SECONDS = 30  # a requeue waits for this, with the time limit close
_SEND_SECONDS, _RETRY_SECONDS = 1.0, 10.0
_BATCH = 900  # metrics in one request
_STATUS = {"completed": "FINISHED", "pruned": "FINISHED", "failed": "FAILED"}  # or else KILLED
_CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By its own defaults, the client keeps a run waiting for minutes when the server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class MLflow(Logger):
    """Continues one MLflow run across resumes, in which each step appears once.

    A thread makes all requests, in order, and keeps them while the server is down. What a killed
    process had not sent is taken from metrics.jsonl by the next.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: dict[str, Any] | None = None,
    ) -> None:
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if login := re.search(r"//([^/]*:[^/]*@)", self._uri or ""):
            hide(login[1], "USER:PASSWORD@")  # the client's errors quote the whole address
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "launcher"
        self._name, self._tags = name, {key: str(value) for key, value in (tags or {}).items()}
        self._last_steps: dict[
            str, int
        ] = {}  # of each metric, as far as the server had it at the start
        self._queue: deque[Callable[[], None] | tuple[Row, int]] = deque()  # or rows, with a time
        self._closing = threading.Event()
        self._error: Exception | None = None

    def check(self) -> None:
        require("logger=mlflow", "mlflow-skinny", ">=3.1")
        if not self._uri:
            raise Refusal(
                "logger=mlflow does not know where the tracking server is.\nExport "
                "MLFLOW_TRACKING_URI, or set the logger's tracking_uri, as in http://host:5000."
            )

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        self._client = MlflowClient(self._uri)
        self._queue.append(partial(self._connect, folder, config, step))
        for row in read_rows(folder / "metrics.jsonl"):
            self.log(row)
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def _connect(self, folder: Path, config: dict[str, Any], step: int) -> None:
        run = self._find_or_create_run(folder)
        self._client.update_run(run.info.run_id, status="RUNNING")
        self._id = run.info.run_id
        has_changed = self._log_settings(run, config)
        for metric in run.data.to_proto().metrics:
            # With other settings, the steps that come again have other values.
            self._last_steps[metric.key] = min(metric.step, step) if has_changed else metric.step

    def _find_or_create_run(self, folder: Path) -> Any:
        id_file, client = folder / "mlflow-id.txt", self._client
        if id_file.exists():
            run = _unless("RESOURCE_DOES_NOT_EXIST", client.get_run, id_file.read_text().strip())
            if run and run.info.lifecycle_stage == "active":
                return run
        if not client.get_experiment_by_name(self._experiment):  # another job may be quicker
            _unless("RESOURCE_ALREADY_EXISTS", client.create_experiment, self._experiment)
        experiment = client.get_experiment_by_name(self._experiment).experiment_id
        name = self._name or str(folder).removeprefix(f"{Path.cwd()}/").removeprefix("outputs/")
        tags = {"launcher.folder": str(folder), **self._tags}
        run = client.create_run(experiment, tags=tags, run_name=name)
        write_text(id_file, run.info.run_id)
        return run

    def _log_settings(self, run: Any, config: dict[str, Any]) -> bool:
        """Returns whether any has changed. A parameter cannot, so its new value becomes a tag."""
        from mlflow.entities import Param, RunTag
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        params, tags = run.data.params, run.data.tags
        settings = {_key(key): str(value)[:MAX_PARAM_VAL_LENGTH] for key, value in leaves(config)}
        new = [Param(key, value) for key, value in settings.items() if key not in params]
        changed = [
            RunTag(f"resumed.{key}", value)
            for key, value in settings.items()
            if key in params and value != tags.get(f"resumed.{key}", params[key])
        ]
        self._client.log_batch(
            self._id, params=new, tags=[*changed, RunTag("launcher.state", "running")]
        )
        return any(decides_training(tag.key.removeprefix("resumed.")) for tag in changed)

    def log(self, row: dict[str, Any]) -> None:
        self._queue.append((row, int(1000 * time.time())))

    def log_file(self, name: str, path: Path, step: int) -> None:
        folder = f"media/{_key(name)}"
        self._queue.append(partial(self._upload, path, folder))

    def _upload(self, path: Path, folder: str) -> None:
        """A server may take metrics and no files, and must still be told how the run ends."""
        try:
            self._client.log_artifact(self._id, str(path), folder)
        except Exception as error:
            print(f"MLflow did not take {path}: {type(error).__name__}")

    def end(self, state: str) -> None:
        self._queue.append(partial(self._terminate, state))

    def _terminate(self, state: str) -> None:
        self._client.set_tag(self._id, "launcher.state", state)
        self._client.set_terminated(self._id, _STATUS.get(state, "KILLED"))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_FINISH_SECONDS)
        if self._queue:
            raise Failure(f"the server has not taken everything: {self._error or 'it is too slow'}")

    def _keep_sending(self) -> None:
        pause, is_last = 0.0, False
        while not is_last:
            is_last, pause = self._closing.wait(pause), _SEND_SECONDS
            try:
                for _ in range(
                    len(self._queue)
                ):  # what comes meanwhile can wait for a fuller batch
                    self._send_next()
            except Exception as error:
                if self._error is None and not is_last:
                    notice(
                        f"warning: logger=mlflow will keep trying to reach its server ({error})."
                    )
                self._error, pause = error, _RETRY_SECONDS

    def _send_next(self) -> None:
        """Make the next call, or send the next rows. Each stays queued until it has arrived."""
        from mlflow.entities import Metric

        if self._queue and callable(call := self._queue[0]):
            call()
            self._queue.popleft()
            return
        metrics: list[Any] = []
        count = 0
        while (
            count < len(self._queue)
            and len(metrics) < _BATCH
            and not callable(item := self._queue[count])
        ):
            (row, milliseconds), count = item, count + 1
            metrics += [
                Metric(key, math.nan if value is None else float(value), milliseconds, row["step"])
                for name, value in row.items()
                if name != "step" and row["step"] > self._last_steps.get(key := _key(name), -1)
            ]
        if metrics:
            self._client.log_batch(self._id, metrics=metrics)
        for _ in range(count):
            self._queue.popleft()


def _key(name: str) -> str:
    """MLflow takes few characters in a name, and none that reads as a path upwards."""
    parts = re.sub(r"[^\w\-./ :]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")


def _unless(code: str, call: Callable[[str], Any], argument: str) -> Any:
    """The call's result, or None if the server answers with that error code."""
    from mlflow.exceptions import MlflowException

    try:
        return call(argument)
    except MlflowException as error:
        if error.error_code != code:
            raise
    return None

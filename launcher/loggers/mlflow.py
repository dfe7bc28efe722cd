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
from launcher.loggers.base import Logger
from launcher.records.metrics import read_rows
from launcher.records.plan import leaves
from launcher.records.roles import decides_training

_FINISH_SECONDS = 30  # a requeue waits for this, with the time limit close
_SEND_SECONDS = 1.0
_BATCH = 1000  # the most metrics that the server takes in one request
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

    A thread sends the values in order, and keeps them while the server is down. What a killed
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
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "launcher"
        self._name, self._tags = name, {key: str(value) for key, value in (tags or {}).items()}
        self._last_steps: dict[str, int] = {}  # of each metric, as far as it is sent or queued
        self._metrics: deque[Any] = deque()
        self._calls: deque[Callable[[], object]] = deque()  # to make once the metrics are sent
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
        run = self._find_or_create_run(folder)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        has_changed = self._log_settings(run, config)
        for metric in run.data.to_proto().metrics:
            # With other settings, the steps that come again have other values.
            self._last_steps[metric.key] = min(metric.step, step) if has_changed else metric.step
        for row in read_rows(folder / "metrics.jsonl"):
            self.log(row)
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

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
        from mlflow.entities import Metric

        step, milliseconds = row["step"], int(1000 * time.time())
        for name, value in row.items():
            if name != "step" and step > self._last_steps.get(key := _key(name), -1):
                self._last_steps[key] = step
                number = math.nan if value is None else float(value)
                self._metrics.append(Metric(key, number, milliseconds, step))

    def log_file(self, name: str, path: Path, step: int) -> None:
        folder = f"media/{_key(name)}"
        self._calls.append(partial(self._upload, path, folder))

    def _upload(self, path: Path, folder: str) -> None:
        """A server may take metrics and no files, and must still be told how the run ends."""
        try:
            self._client.log_artifact(self._id, str(path), folder)
        except Exception as error:
            print(f"MLflow did not take {path}: {type(error).__name__}")

    def end(self, state: str) -> None:
        self._calls.append(partial(self._client.set_tag, self._id, "launcher.state", state))
        self._calls.append(
            partial(self._client.set_terminated, self._id, _STATUS.get(state, "KILLED"))
        )

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_FINISH_SECONDS)
        if self._metrics or self._calls:
            raise Failure(f"the server has not taken everything: {self._error or 'it is too slow'}")

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_SEND_SECONDS)
            try:
                self._send()
            except Exception as error:
                self._error = error

    def _send(self) -> None:
        """An item leaves its queue only once the server has it."""
        while self._metrics or self._calls:
            if count := min(len(self._metrics), _BATCH):
                self._client.log_batch(self._id, metrics=[self._metrics[n] for n in range(count)])
                for _ in range(count):
                    self._metrics.popleft()
            else:
                self._calls[0]()
                self._calls.popleft()
            if len(self._metrics) < _BATCH and not (self._calls or self._closing.is_set()):
                return  # the rest can wait for more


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

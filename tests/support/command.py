"""Run `python -m launcher`: in a process forked from the warm server, or in a new interpreter."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import gpus
from tests.support.results import Run
from tests.support.server import CONF, ROOT, start_process

TIMEOUT = 300


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def _main(arguments, folder, environment, output, prepare):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare:
        prepare()
    from launcher.commands import main

    sys.exit(int(main(arguments)))


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def expect(self, status):
        if asked := re.search(r"hardware.devices=(\d+), but this machine has", self.err):
            gpus.require_count(int(asked[1]) * (status != 2))
        assert self.status == status, self.text
        return self

    def refused(self, *phrases):
        self.expect(2)
        assert "Traceback" not in self.text
        assert [phrase for phrase in phrases if phrase not in self.err] == [], self.err
        return self


class Command:
    def __init__(self, process, output):
        self.process = process
        self.output = output
        self.pid = process.pid

    def children(self):
        return sorted(psutil.Process(self.pid).children(), key=psutil.Process.create_time)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number):
        os.kill(self.pid, number)

    def printed(self, suffix=".out"):
        path = self.output.with_suffix(suffix)
        return path.read_text() if path.exists() else ""

    def wait(self):
        self.process.join(TIMEOUT)
        assert self.process.exitcode is not None, "the command hangs"
        return Result(self.process.exitcode, self.printed(), self.printed(".err"))


class Commands:
    """Its folder is a user's project that has the test recipes' options in conf/."""

    def __init__(self, folder: Path, hardware):
        self.hardware = hardware  # which `hardware=auto` comes to
        self.folder = folder / "project"
        shutil.copytree(CONF, self.folder / "conf")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = {**os.environ, "PYTHONPATH": path}
        self.outputs = (folder / f"command-{number}" for number in itertools.count())
        self.started = []

    def variables(self, **more):
        """The whole environment of a command."""
        return gpus.environment(self.hardware, self.environment | more)

    def start(self, *arguments, prepare=None, **variables):
        output = next(self.outputs)
        job = (list(map(str, arguments)), self.folder, self.variables(**variables), output, prepare)
        process = start_process(self.hardware, _main, *job)
        self.started.append(process)
        return Command(process, output)

    def __call__(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def shell(self, *command, **variables):
        """Any program, with nothing imported beforehand."""
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables(**variables),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def fresh(self, *arguments, **variables):
        return self.shell(sys.executable, "-m", "launcher", *arguments, **variables)

    def train(self, name, *overrides, status=0, **options):
        self(*overrides, f"hydra.run.dir={name}", **options).expect(status)
        return self.run(name)

    def run(self, name):
        return Run(self.folder / name)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def close(self):
        for process in self.started:
            process.kill()
            process.join()


def all_gone(watched):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, watched))

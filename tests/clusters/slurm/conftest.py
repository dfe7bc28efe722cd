"""A real, private SLURM cluster of two nodes, on loopback."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time

import pytest

from tests.support.command import wait_until
from tests.support.server import ROOT


def sandbox(**settings):
    if not shutil.which("sbatch"):
        assert not os.environ.get("REQUIRE_SLURM"), "SLURM is not installed"
        pytest.skip("SLURM is not installed; tools/slurm-sandbox --help names its packages")
    tool = ROOT / "tools" / "slurm-sandbox"
    environment = os.environ | {f"SLURM_SANDBOX_{key}": value for key, value in settings.items()}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        subprocess.run([tool, "up", folder], env=environment, check=True)
        yield f"{folder}/etc/slurm.conf"
        subprocess.run([tool, "down", folder], check=True)


@pytest.fixture(scope="session")
def plain_site():
    yield from sandbox(ACCOUNTING="0", CONF="MaxArraySize=4")


@pytest.fixture(scope="session")
def gpu_site():
    yield from sandbox(ACCOUNTING="1", GPUS="2")


class Slurm:
    def __init__(self, cli, conf):
        self.cli = cli
        cli.environment["SLURM_CONF"] = conf

    def __call__(self, *command):
        return self.cli.shell(*command).expect(0).out

    def submit(self, name, *overrides):
        self.cli("cluster=slurm", *overrides, f"hydra.run.dir={name}").expect(0)
        return self.cli.run(name)

    def job(self, job_id):
        return dict(re.findall(r"(\S+?)=(\S*)", self("scontrol", "show", "job", job_id)))

    def status(self, name):
        return json.loads(self.cli("status", name, "--json").expect(0).out)

    def wait(self):
        wait_until(lambda: time.sleep(0.3) or not self("squeue", "-h"), "an empty queue")

    def close(self):
        if jobs := self("squeue", "-ho", "%F").split():
            self("scancel", "--quiet", *jobs)
        self.wait()


@pytest.fixture
def slurm(cli, plain_site):
    slurm = Slurm(cli, plain_site)
    yield slurm
    slurm.close()


@pytest.fixture
def gpu_slurm(cli, gpu_site):
    slurm = Slurm(cli, gpu_site)
    yield slurm
    slurm.close()

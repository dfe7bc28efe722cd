"""A real, private SLURM cluster of two nodes, on loopback."""

import getpass
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest

from tests.support import gpus
from tests.support.command import wait_until
from tests.support.server import ROOT

LEAN = "PartitionName=lean Nodes=ALL DefCpuPerGPU=3"


def sandbox(**settings):
    if not shutil.which("sbatch"):
        assert not os.environ.get("REQUIRE_SLURM"), "SLURM is not installed"
        pytest.skip("SLURM is not installed; tools/slurm-sandbox --help names its packages")
    tool = ROOT / "tools" / "slurm-sandbox"
    environment = os.environ | {f"SLURM_SANDBOX_{key}": value for key, value in settings.items()}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        subprocess.run([tool, "up", folder], env=environment, check=True)
        conf = f"{folder}/etc/slurm.conf"
        if settings["ACCOUNTING"] == "1":
            add_account(conf)
        yield conf
        subprocess.run([tool, "down", folder], check=True)


def add_account(conf):
    """The user's jobs go to `free`, unless they name `scarce`, which takes two at a time."""
    user = getpass.getuser()
    for order in (
        "add account free,scarce",
        f"add user {user} account=free,scarce",
        f"modify user {user} set defaultaccount=free",
        f"modify user {user} where account=scarce set maxsubmitjobs=2",
    ):
        environment = os.environ | {"SLURM_CONF": conf}
        subprocess.run(["sacctmgr", "-Qi", *order.split()], env=environment, check=True)


@pytest.fixture(scope="session")
def plain_site():
    yield from sandbox(ACCOUNTING="0", CONF="MaxArraySize=4")


@pytest.fixture(scope="session")
def plain_site_with_gpus():
    yield from sandbox(ACCOUNTING="0", GPUS="2", CONF="MaxArraySize=4")


@pytest.fixture(scope="session")
def gpu_site():
    yield from sandbox(ACCOUNTING="1", GPUS="2", CONF="AccountingStorageEnforce=limits\n" + LEAN)


class Slurm:
    def __init__(self, cli, conf):
        self.cli = cli
        cli.environment["SLURM_CONF"] = conf

    def __call__(self, *command):
        return self.cli.shell(*command).expect(0).out

    def submit(self, name, *overrides):
        self.cli("cluster=slurm", *overrides, f"hydra.run.dir={name}").expect(0)
        return self.cli.run(name)

    def with_program(self, name, script):
        """A PATH on which a shell script stands in front of one of SLURM's programs, as $REAL."""
        path = self.cli.write(f".bin/{name}", f"#!/bin/sh\nREAL={shutil.which(name)}\n{script}\n")
        path.chmod(0o755)
        return f"{path.parent}:{self.cli.environment['PATH']}"

    def job(self, job_id):
        return dict(re.findall(r"(\S+?)=(\S*)", self("scontrol", "show", "job", job_id)))

    def status(self, name):
        return json.loads(self.cli("status", name, "--json").expect(0).out)

    def occupy(self, node):
        """Returns the id of a job that holds the whole node."""
        options = ["--parsable", "--exclusive", "-w", node, "-o", "/dev/null"]
        job_id = self("sbatch", *options, "--wrap", "sleep 600").strip()
        wait_until(lambda: self.job(job_id)["JobState"] == "RUNNING")
        return job_id

    def preempt_all(self):
        self("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")

    @contextmanager
    def node_down(self, node):
        self("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
        try:
            yield
        finally:
            self("scontrol", "update", f"nodename={node}", "state=resume")
            wait_until(lambda: "*" not in self("sinfo", "-h", "-n", node, "-o", "%t"))

    def wait(self):
        wait_until(lambda: time.sleep(0.3) or not self("squeue", "-h"), "an empty queue")

    def close(self):
        if jobs := self("squeue", "-ho", "%F").split():
            self("scancel", "--quiet", *jobs)
        self.wait()


@pytest.fixture
def slurm(cli, hardware, request):
    if hardware == "cuda" and gpus.real():
        pytest.skip("the sandbox's nodes would share this machine's GPUs, which NCCL refuses.")
    site = "plain_site_with_gpus" if hardware == "cuda" else "plain_site"
    slurm = Slurm(cli, request.getfixturevalue(site))
    yield slurm
    slurm.close()


@pytest.fixture
def gpu_slurm(cli, gpu_site):
    slurm = Slurm(cli, gpu_site)
    yield slurm
    slurm.close()

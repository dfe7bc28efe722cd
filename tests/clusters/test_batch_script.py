"""What needs no SLURM: the script of a dry run, its settings, and ranks that torchrun starts."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import Refusal
from launcher.clusters.slurm.request import Request
from tests.support.ranks import plan_for
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

DRY = ["recipe=line", "cluster=slurm", "dry_run=true"]


@pytest.mark.cpu_only
def test_dry_run_prints_the_script_without_slurm_or_a_gpu(cli):
    resources = ["hardware=cuda", "hardware.nodes=2", "hardware.devices=8", "cluster.gpu_type=a100"]
    site = ["cluster.time=2-00:00:00", "cluster.exclude=node[01-04],x", "cluster.account=proj@a100"]
    extra = ["+cluster.extra.licenses=a:1", "cluster.container='apptainer exec --nv my image.sif'"]
    script = cli(*DRY, *resources, *site, *extra, PATH="/nonexistent").expect(0).out
    for option in (
        *("nodes=2", "ntasks-per-node=8", "gpus-per-node=a100:8", "time=2-00:00:00"),
        *("exclude='node[01-04],x'", "account=proj@a100", "licenses=a:1", "signal=USR2@300"),
    ):
        assert script.count(f"#SBATCH --{option.partition('=')[0]}=") == 1
        assert f"#SBATCH --{option}\n" in script
    assert "apptainer exec --nv my image.sif python" in script
    assert not (cli.folder / "outputs").exists()


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("cluster.time=2h", "not a time"),
        ("cluster.mem=lots", "not a size"),
        ("cluster.extra={gres:'gpu:8'}", "hardware.devices"),
        ("cluster.extra={partition:a}", "Use cluster.partition"),
        ("cluster.gpu_type=a100", "asks for no GPU"),
        ("cluster.comment='a\nb'", "line break"),
    ],
)
def test_bad_request_is_refused(override, phrase):
    with pytest.raises(Refusal, match=phrase):
        plan_for(*DRY, "hardware=cpu", override)


@given(st.integers(0, 9), st.integers(0, 23), st.integers(1, 59))
def test_time_limits_are_parsed_as_slurm_parses_them(days, hours, minutes):
    total = (days * 24 + hours) * 60 + minutes
    clock = f"{days * 24 + hours}:{minutes:02d}:00"
    for time in (f"{total}", f"{total}:00", clock, f"{days}-{hours}:{minutes}"):
        assert Request(time=time).seconds() == 60 * total
        assert 15 <= Request(time=time).warning_seconds() <= 60 * total / 4


def test_run_under_torchrun_matches_a_local_run(cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["recipe=line", "train.steps=4", "hardware.devices=2"]
    cli.shell(*torchrun, "-m", "launcher", *arguments).expect(0)
    (folder,) = cli.folder.glob("outputs/*/*")
    assert_identical(cli.run(folder).weights, cli.train("local", *arguments).weights)


def test_site_may_list_its_gaudis_as_a_type_of_gpu():
    plan = plan_for(*DRY, "hardware=gaudi_double", "cluster.extra={gres:'gpu:hl225:8'}")
    assert Request(extra={"gres": "gpu:hl225:8"}).options(plan)["gres"] == "gpu:hl225:8"

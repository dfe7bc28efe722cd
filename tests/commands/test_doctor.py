import json

import pytest

from launcher.strategies import DDP

pytestmark = pytest.mark.slow


class Doubling(DDP):
    def backward(self, loss, last):
        super().backward(2 * loss, last)


class Dying(DDP):
    def wrap(self, job):
        raise SystemExit("no driver")


def findings(cli):
    (path,) = cli.folder.glob("outputs/doctor/*/doctor.json")
    return {name: found[0] for name, found in json.loads(path.read_text()).items()}


def test_doctor_compares_every_installed_strategy_with_plain_pytorch(cli):
    cli.write("conf/strategy/doubling.yaml", f"_target_: {__name__}.Doubling")
    result = cli("doctor", "precision=bf16").expect(1)
    engines = ("colossalai", "colossalai_gemini", "ddp", "deepspeed", "fsdp")
    assert findings(cli) == {
        **dict.fromkeys(("devices", "software", "shared folder", "locks", "all-reduce"), "ok"),
        **{f"strategy={name} precision=bf16": "ok" for name in engines},
        "strategy=doubling precision=bf16": "FAILED",
    }
    assert "gradient norms are off" in result.out and "Do not use strategy=doubling" in result.out


def test_doctor_reports_the_check_in_which_its_job_died(cli):
    cli.write("conf/strategy/dying.yaml", f"_target_: {__name__}.Dying")
    shown = cli("doctor", "strategy=dying,ddp", "precision=32").expect(1).out
    assert "strategy=dying precision=32  FAILED      SystemExit: no driver" in shown
    assert findings(cli)["strategy=ddp precision=32"] == "not tested"


@pytest.mark.matrix
def test_doctor_reports_or_explains_every_requested_case(cli):
    asked = ["strategy=colossalai", "strategy.stage=1,2", "precision=32,bf16-true"]
    assert "cannot run precision=bf16-true" in cli("doctor", *asked).expect(0).out
    cases = {f"strategy=colossalai precision=32 strategy.stage={stage}": "ok" for stage in (1, 2)}
    assert cases.items() <= findings(cli).items()
    cli("doctor", "hardware.devices=1,2").refused("Run it once for each")

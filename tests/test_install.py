import importlib.util
import subprocess
import sys
import zipfile

import pytest

from tests.support.server import ROOT

pytestmark = pytest.mark.slow


def test_wheel_is_complete_and_does_not_shadow_the_users_packages(cli, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    packages = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert packages == {"launcher"}

    cli.write("recipes/__init__.py", "raise SystemExit('the user has a package of this name')")
    installed = {"PYTHONPATH": str(site)}
    where = cli.shell(sys.executable, "-c", "import launcher; print(launcher.SHIPPED)", **installed)
    assert where.out.strip() == str(site / "launcher")
    cli.fresh("-m", "train.steps=1", "recipe.eval_characters=100", **installed).expect(0)
    assert "conf/cluster/site.yaml" in cli.fresh("init", "new", **installed).expect(0).out
    cli("init", "new").refused("already has")


def test_checkout_adds_only_its_recipes_and_configs_to_the_package():
    assert importlib.util.find_spec("launcher.recipes.char_lm")
    assert not any(importlib.util.find_spec(f"launcher.{name}") for name in ("tests", "docs"))

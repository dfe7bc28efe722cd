import re
from dataclasses import replace

import pytest
import yaml

from launcher.base.errors import Refusal
from launcher.runs.settings import SECTIONS, default_config
from launcher.strategies.assembly import assemble
from tests.hf import models
from tests.support.cells import accepts, cells
from tests.support.manual import follow, table
from tests.support.plain import TOLERANCE
from tests.support.ranks import plan_for
from tests.support.server import ROOT
from tests.zoo import REFUSED, ZOO

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# tests/clusters/slurm follows the first, and the others' commands run benchmarks or tests.
ELSEWHERE = ("slurm.md", "benchmarks.md", "simulated-gpus.md")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in ELSEWHERE], ids=lambda p: p.name
)
def test_the_examples_run(cli, page, tmp_path):
    text = page.read_text()
    if "\n  model: HuggingFaceTB" in text:
        text = re.sub(r"(?<=\n  model: ).*", str(models.save(tmp_path / "model")), text)
    follow(cli, cli.write("page.md", text))


def test_the_starter_runs_as_its_readme_says(cli):
    cli("init", ".").expect(0)
    follow(cli, cli.folder / "README.md")


def test_the_support_table_is_what_the_plugins_accept():
    def takes(*overrides):
        try:
            return bool(plan_for(*overrides))
        except Refusal:
            return False

    def compiles(cell):
        eager = ["hardware.lazy=false"] * cell.is_on_gaudi
        return takes(*cell.overrides(), *eager, "train.compile=true")

    found = {}
    for cell in cells():
        if cell.precision == "16" and not cell.offload:
            answers = {name: accepts(replace(cell, precision=name)) for name in TOLERANCE}
            answers |= {"offload": accepts(replace(cell, offload=True)), "compile": compiles(cell)}
            stage = "" if cell.stage is None else str(cell.stage)
            shards = (
                assemble(plan_for(*cell.overrides()))[1].capabilities.shards
                if not cell.is_on_gaudi
                else ()
            )
            phased = ["recipe=line", "recipe._target_=tests.research.Duel"]
            answers["phases"] = takes(*cell.overrides(), *phased)
            found[cell.strategy, stage] = {
                **{name: "yes" if answer else "no" for name, answer in answers.items()},
                "Shards": ", ".join(shards) or "nothing",
            }
    rows = table(DOCS / "strategies.md", "Strategy")
    assert {(row.pop("Strategy"), row.pop("Stage")): row for row in rows} == found


def test_the_zoo_table_is_what_the_zoo_expects():
    rows = table(DOCS / "strategies.md", "Model")
    assert {row["Model"]: row["Refused under"] for row in rows} == {
        name: ", ".join(REFUSED.get(recipe, ())) or "nothing" for name, recipe in ZOO.items()
    }


def test_every_option_is_listed():
    for row in table(DOCS / "configuration.md", "Group"):
        options = {path.stem for path in (ROOT / "conf" / row["Group"]).glob("*.yaml")}
        assert options <= set(re.findall(r"[\w-]+", row["Options, the default first"]))


def test_every_key_is_described_and_the_defaults_are_right():
    config = default_config()
    manual = "".join(page.read_text() for page in PAGES)
    for section in SECTIONS:
        for key in config[section]:
            assert f"{section}.{key}" in manual or f"`{key}`" in manual
    for page in ("configuration.md", "checkpoints.md", "evaluation.md"):
        for row in table(DOCS / page, "Key"):
            section, _, key = row["Key"].rpartition(".")
            assert config.get(section, config)[key] == yaml.safe_load(row["Default"]), row


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

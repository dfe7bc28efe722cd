"""The manual's examples run, its links resolve, and its reference says what the source does."""

import importlib
import inspect
import json
import re
from argparse import ArgumentParser
from dataclasses import replace

import pytest
import yaml
from omegaconf import OmegaConf

import launcher
from launcher.base import limits
from launcher.base.errors import Exit, Refusal
from launcher.checkpoints import manifest
from launcher.commands import COMMANDS
from launcher.config.compose import Composer
from launcher.records import migrations, record, search
from launcher.records.settings import PLUGIN_GROUPS, default_config
from launcher.strategies.assembly import assemble
from tests.hf import models
from tests.support.cells import accepts, cells
from tests.support.manual import DOCS, follow, listed, prose, table, titles
from tests.support.plain import TOLERANCE
from tests.support.ranks import plan_for
from tests.support.server import RELEASED, ROOT
from tests.zoo import REFUSED, ZOO

REFERENCE = DOCS / "reference"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
# tests/clusters/slurm follows the first two, and the third's command runs the tests.
ELSEWHERE = ("slurm.md", "restarts.md", "simulated-gpus.md")
EXAMPLES = [page for page in PAGES if page.name not in ELSEWHERE and "```sh" in page.read_text()]
PUBLIC_MODULES = (
    *("strategies", "precision", "hardware", "loggers", "plugins", "values", "schedules"),
    *("optimizers", "text", "weights", "cache"),
)
TRAIN = "(none)"  # how the reference writes the command that has no name


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def project(cli, tmp_path):
    """Commands whose dry runs cannot reach a SLURM cluster that this machine belongs to."""
    (tmp_path / "slurm.conf").touch()
    cli.environment["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    return cli


@pytest.mark.slow
@pytest.mark.matrix(but=["README", "tutorial", "study", "callbacks", "architecture", "plugins"])
@pytest.mark.parametrize("page", EXAMPLES, ids=page_id)
def test_the_examples_run(project, page, tmp_path):
    text = page.read_text()
    if "\n  model: HuggingFaceTB" in text:
        text = re.sub(r"(?<=\n  model: ).*", str(models.save(tmp_path / "model")), text)
    follow(project, project.write("page.md", text))
    if page.name == "study.md":
        assert [
            line.count("±") for line in (project.folder / "paper/table.md").read_text().splitlines()
        ] == [0, 0, 2, 2, 2]
        assert len(launcher.runs(project.folder / "outputs/rates")) == 9
    if page.name == "callbacks.md":
        run = project.run("outputs/target")
        assert [row["step"] for row in run.rows if "weight_norm" in row] == [10, 20]


@pytest.mark.slow
@pytest.mark.matrix
def test_the_starter_runs_as_its_readme_says(project):
    project("init", ".").expect(0)
    follow(project, project.folder / "README.md")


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
    rows = table(REFERENCE / "guarantees.md", "Strategy")
    for row in rows:
        del row["#"]
    assert {(row.pop("Strategy"), row.pop("Stage")): row for row in rows} == found


def test_the_zoo_table_is_what_the_zoo_expects():
    rows = table(REFERENCE / "guarantees.md", "Model")
    assert {row["Model"]: row["Refused under"] for row in rows} == {
        name: ", ".join(REFUSED.get(recipe, ())) or "nothing" for name, recipe in ZOO.items()
    }


def options_of(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def test_every_option_is_listed_with_the_default_first():
    choices = Composer().compose([]).hydra.runtime.choices
    rows = {row["Group"]: row for row in table(REFERENCE / "config.md", "Group")}
    assert rows.keys() == {*PLUGIN_GROUPS, "experiment"}
    text = (REFERENCE / "config.md").read_text()
    for group, row in rows.items():
        options = re.search(rf"^\| `{group}` \|(.*)", text, re.MULTILINE)[1]
        assert sorted(re.findall("`(.+?)`", options)) == options_of(group)
        assert re.match(r"\w+", row["Options, the default first"])[0] == (choices[group] or "none")


def flattened(node, prefix=""):
    """The keys that a user sets. A `_target_` is one only where it is left to be filled in."""
    for key, value in node.items():
        if isinstance(value, dict) and (value or key in PLUGIN_GROUPS):
            yield from flattened(value, f"{prefix}{key}.")
        elif not key.startswith("_") or value in (None, "???"):
            yield prefix + key, value


@pytest.fixture(scope="module")
def defaults():
    """By key, and by the option that has the key, which is "" if all options of its group do."""
    found = {(key, ""): value for key, value in flattened(default_config())}
    composer = Composer()
    for group in PLUGIN_GROUPS:
        for option in options_of(group):
            node = OmegaConf.to_container(composer.compose([f"{group}={option}"])[group])
            own = flattened(node, f"{group}.")
            found |= {(key, option): value for key, value in own if (key, "") not in found}
    return found


def test_each_key_has_one_row_with_its_default(defaults):
    documented = {}
    for row in table(REFERENCE / "config.md", "Key"):
        assert row["Meaning"], row
        own_section = row["#"] if row["#"] in options_of("recipe") else ""
        for option in listed(row.get("Only for", own_section)):
            assert (row["Key"], option) not in documented, row
            documented[row["Key"], option] = yaml.safe_load(row["Default"])
    assert documented == defaults


def test_each_key_of_a_search_has_a_row_with_its_default():
    node = Composer().compose(["hydra/sweeper=optuna"]).hydra.sweeper
    rows = table(REFERENCE / "config.md", "Key of a search")
    assert {row["Key of a search"]: yaml.safe_load(row["Default"]) for row in rows} == {
        f"hydra.sweeper.{key}": node[key] for key in node if key not in ("_target_", "sampler")
    }


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_keys_that_a_page_mentions_exist(page, defaults):
    sections = "train|checkpoint|cluster|strategy|scheduler"
    mentioned = re.findall(rf"`((?:{sections})\.[a-z_0-9]+)[`=]", page.read_text())
    known = {".".join(key.split(".")[:2]) for key, _ in defaults}
    assert set(mentioned) - known == set()


class Parsing(Exception):
    """Carries a command's parser out of its `main`."""


def flags_of(command, monkeypatch):
    def capture(parser, *_):
        raise Parsing(parser)

    monkeypatch.setattr(ArgumentParser, "parse_args", capture)
    monkeypatch.setattr(ArgumentParser, "parse_intermixed_args", capture)
    module = "train" if command == TRAIN else command
    with pytest.raises(Parsing) as caught:
        importlib.import_module(f"launcher.commands.{module}").main([])
    flags = {flag for action in caught.value.args[0]._actions for flag in action.option_strings}
    return flags - {"-h", "--help", "--version"}


def test_every_command_and_flag_has_a_row(monkeypatch):
    page, commands = REFERENCE / "commands.md", [TRAIN, *COMMANDS]
    assert sorted(row["Command"] for row in table(page, "Command")) == sorted(commands)
    documented = {
        (command, flag)
        for row in table(page, "Flag")
        for command in listed(row["Of"])
        for flag in listed(row["Flag"])
    }
    assert documented == {(each, flag) for each in commands for flag in flags_of(each, monkeypatch)}


def test_every_exit_status_has_a_row():
    assert [int(row["Status"]) for row in table(REFERENCE / "commands.md", "Status")] == list(Exit)


def public_names():
    found = {name: getattr(launcher, name) for name in launcher.__all__}
    for owner in PUBLIC_MODULES:
        module = importlib.import_module(f"launcher.{owner}")
        found |= {f"{owner}.{name}": getattr(module, name) for name in module.__all__}
    for owner in ("Recipe", "Callback", "context", "Run"):
        names = [name for name in dir(found[owner]) if not name.startswith("_")]
        found |= {f"{owner}.{name}": inspect.getattr_static(found[owner], name) for name in names}
    return found | {"Run.folder": None}  # only an instance has it


def test_every_public_name_has_a_row_with_its_arguments():
    public = public_names()
    written = [name for row in table(REFERENCE / "api.md", "Name") for name in listed(row["Name"])]
    assert sorted(name.partition("(")[0] for name in written) == sorted(public)
    for name, arguments in re.findall(r"(\S+)\((.*)\)", "\n".join(written)):
        expected = [each for each in inspect.signature(public[name]).parameters if each != "self"]
        assert re.findall(r"\w+", arguments) == expected, name


def fields_in(heading):
    rows = table(REFERENCE / "formats.md", heading)
    return {name for row in rows for name in listed(row[heading])}


def test_the_format_numbers_are_the_newest():
    rows = table(REFERENCE / "formats.md", "Format of")
    assert {row["Format of"]: int(row["Newest"]) for row in rows} == {
        "a run's folder": record.FORMAT,
        "a plan and a config": migrations.FORMAT,
        "a search": search.FORMAT,
        "a checkpoint": manifest.FORMAT,
    }


def test_every_field_of_a_record_has_a_row():
    assert fields_in("In run.json") == record.Record().as_json().keys()


def test_every_field_of_the_stored_manifests_has_a_row():
    paths = [*RELEASED.rglob(manifest.NAME), *(ROOT / "tests" / "formats").rglob(manifest.NAME)]
    stored = {field for path in paths for field in json.loads(path.read_text())}
    assert stored and stored - fields_in("In the manifest") == set()


def test_the_limits_are_those_of_the_source():
    text = " ".join(row["Most"] for row in table(REFERENCE / "config.md", "What"))
    numbers = re.findall(r"(\d[\d,]*)( MiB)?", text)
    assert {int(number.replace(",", "")) << (20 if unit else 0) for number, unit in numbers} == {
        *(limits.SWEEP_JOBS, limits.LINE_CHARACTERS, limits.SNAPSHOT_BYTES),
        *(value for name, value in vars(limits).items() if name.startswith("CONFIG_")),
    }


def anchors(page):
    """Those that GitHub makes of a page's titles."""
    return {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles(page.read_text())}


def links(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page.read_text())):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_links_and_anchors_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{page_id(target)}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(ROOT / "README.md")} == set()

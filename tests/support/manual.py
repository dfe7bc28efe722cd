"""Read the manual's tables, and do what a page shows: write its files and run its commands."""

import re
import runpy
import shlex
import sys
from functools import partial

import yaml

from tests.support.server import ROOT

DOCS = ROOT / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)
TABLE = re.compile(r"^(?:\|.*\n)+", re.MULTILINE)


def set_defaults(cli, recipe, **settings):
    """Give a shipped recipe other defaults, so that the commands can be run as they are written."""
    shipped = yaml.safe_load((ROOT / "conf" / "recipe" / f"{recipe}.yaml").read_text())
    config = {"recipe": shipped.get("recipe", shipped) | settings, "train": {"steps": 4}}
    cli.write(f"conf/recipe/{recipe}.yaml", f"# @package _global_\n{yaml.dump(config)}")


def follow(cli, page):
    """Write each block that has a title to that file, and run each line of the `sh` blocks."""
    set_defaults(cli, "char_lm", width=16, layers=1, eval_characters=256, sample_characters=4)
    ran = 0
    for language, title, body in BLOCK.findall(page.read_text()):
        if title:
            cli.write(title, body)
        for line in body.splitlines() if language == "sh" else []:
            _run(cli, shlex.split(line, comments=True))
            ran += 1
    assert ran, f"{page} has no example"


def _run(cli, words):
    match words:
        case ["python", "-m", "launcher", *arguments]:
            cli(*arguments).expect(0)
        case ["python", script]:  # in a fork of the server, which has done the slow imports
            cli(prepare=partial(_run_script, script)).expect(0)
        case ["cd", folder]:
            cli.folder /= folder
        case ["make", *_]:  # that is how these tests are run
            pass
        case _:
            cli.shell(*(sys.executable if word == "python" else word for word in words)).expect(0)


def _run_script(path):
    runpy.run_path(path, run_name="__main__")
    sys.exit(0)


def table(page, first_heading):
    """The rows of all tables whose first column has that heading, without their backticks.

    Each row also has the title of its section, under the key "#".
    """
    found, text = [], page.read_text()
    for match in TABLE.finditer(text):
        lines = [line.replace("`", "").split("|")[1:-1] for line in match[0].splitlines()]
        headings, _, *rows = ([cell.strip() for cell in line] for line in lines)
        if headings[0] == first_heading:
            section = titles(text[: match.start()])[-1]
            found += [dict(zip(headings, row, strict=True)) | {"#": section} for row in rows]
    assert found, f"{page} has no table of {first_heading}"
    return found


def prose(text):
    return BLOCK.sub("", text)


def titles(text):
    return re.findall(r"^#+ (.+)", prose(text).replace("`", ""), re.MULTILINE)


def listed(cell):
    """The items of a cell, which are separated by commas outside parentheses."""
    return re.split(r", (?![^(]*\))", cell)

"""Do what a page of the manual shows: write its titled blocks to files, and run its commands."""

import re
import shlex
import sys

import yaml

from tests.support.server import ROOT

BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)


def set_defaults(cli, recipe, **settings):
    """Give a shipped recipe other defaults, so that the commands can be run as they are written."""
    shipped = yaml.safe_load((ROOT / "conf" / "recipe" / f"{recipe}.yaml").read_text())
    config = {"recipe": shipped.get("recipe", shipped) | settings, "train": {"steps": 4}}
    cli.write(f"conf/recipe/{recipe}.yaml", f"# @package _global_\n{yaml.dump(config)}")


def follow(cli, page):
    set_defaults(cli, "char_lm", width=16, layers=1, eval_characters=256, sample_characters=4)
    ran = 0
    for language, title, body in BLOCK.findall(page.read_text()):
        if title:
            cli.write(title, body)
        for line in body.splitlines() if language == "sh" else []:
            words = shlex.split(line, comments=True)
            if words[:3] == ["python", "-m", "launcher"]:
                cli(*words[3:]).expect(0)
            elif words[0] != "make":  # that is how these tests are run
                cli.shell(*(sys.executable if w == "python" else w for w in words)).expect(0)
            ran += 1
    assert ran, f"{page} has no example"


def table(page, first_heading):
    """The rows of the first table whose first column has that heading, without their backticks."""
    text = re.search(rf"^\| {first_heading} \|.*\n(\|.*\n)+", page.read_text(), re.MULTILINE)[0]
    lines = [line.replace("`", "").split("|")[1:-1] for line in text.splitlines()]
    headings, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]

"""What a snapshot copies, what it links to, and what a job then imports."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from launcher.base import limits
from launcher.clusters.snapshot import ProjectCode
from launcher.records.code import import_paths

pytestmark = pytest.mark.slow


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", {"mine.py": ""})
    return tmp_path / "project"


def take(project):
    snapshot = project / "runs" / "first" / ".launcher" / "code-1"
    snapshot.parent.mkdir(parents=True)
    return snapshot, ProjectCode(project).take_snapshot(snapshot)


def listing(folder):
    """The copied files, and the links."""
    paths = [Path(top, name) for top, inner, files in os.walk(folder) for name in inner + files]
    links = {str(path.relative_to(folder)) for path in paths if path.is_symlink()}
    return {str(path.relative_to(folder)) for path in paths if path.is_file()} - links, links


def imported(snapshot, name):
    path = os.pathsep.join(map(str, import_paths(snapshot)))
    command = [sys.executable, "-S", "-c", f"import {name}; print({name}.WORD)"]
    return subprocess.check_output(command, env={"PYTHONPATH": path}, text=True).strip()


@pytest.mark.parametrize("is_repository", [True, False])
def test_what_git_ignores_is_linked_and_never_copied(project, is_repository):
    secrets = ["secrets.yaml", "conf/local/keys.json", "private/token.py", "local_settings.py"]
    write(project, dict.fromkeys([*secrets, "conf/recipe/mine.yaml"], "x = 1"))
    write(project, {".gitignore": "secrets.yaml\nlocal*\nprivate/\n"})
    if is_repository:
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    copies, links = listing(take(project)[0] / "project")
    assert copies == {"mine.py", "conf/recipe/mine.yaml"}
    assert links == {"secrets.yaml", "conf/local", "private", "local_settings.py"}


@pytest.mark.parametrize("where", ["repository", "plain folder", "no git"])
def test_nested_negated_and_malformed_ignore_rules_act_as_in_git(project, where, monkeypatch):
    kept = {"keep.json", "src/a.py", "src/own.json", "src/top.py", "src/build.py"}
    ignored = {"a.json", "top.py", "src/b.json", "src/c.py"}
    write(project, dict.fromkeys([*kept, *ignored, "build/a.py"], ""))
    rules = "\ufeff*.json\r\n!keep.json\r\n!\n[z-a]\nodd\\\n/top.py\nbuild*/\n"
    write(project, {".gitignore": rules, "src/.gitignore": "!own.json\nc.py"})
    if where == "repository":
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    elif where == "no git":
        monkeypatch.setenv("PATH", "")
    assert listing(take(project)[0] / "project") == ({"mine.py", *kept}, {*ignored, "build"})


def test_a_tracked_file_is_copied_although_a_rule_matches_it(project):
    write(project, {".gitignore": "data/", "data/loader.py": ""})
    for command in (["init", "-q"], ["add", "-f", "data/loader.py"]):
        subprocess.run(["git", *command], cwd=project, check=True)
    assert listing(take(project)[0] / "project") == ({"mine.py", "data/loader.py"}, set())


@pytest.mark.parametrize("method", ["take_snapshot", "keep_code"])
def test_well_known_secret_files_are_linked_unless_imported(project, monkeypatch, method):
    secrets = {"credentials.json", "conf/secrets.yaml", "Secrets.toml", "secrets.sh", "id_rsa"}
    secrets |= {"tls.pem", "a.key", ".env", ".env.local", ".netrc", "token.json", "hf_token.txt"}
    secrets |= {"my-service-account.json", "client_secret_1.json", "api_key.txt", "secrets_dev.py"}
    source = {"credentials.py", "tokenizer.json", "tokens.txt", "next_token/a.yaml"}
    write(project, dict.fromkeys([*secrets, *source, "secrets/cloud.json", ".hidden.json"], ""))
    module = types.SimpleNamespace(__file__=str(project / "credentials.py"))
    monkeypatch.setitem(sys.modules, "credentials", module)
    getattr(ProjectCode(project), method)(snapshot := project.parent / "code-1")
    assert listing(snapshot / "project") == ({"mine.py", *source}, {*secrets, "secrets"})


def test_a_project_inside_an_ignored_folder_is_still_copied(project):
    write(project.parent, {".gitignore": "*\nsecrets.yaml", "project/secrets.yaml": ""})
    subprocess.run(["git", "init", "-q"], cwd=project.parent, check=True)
    assert listing(take(project)[0] / "project") == ({"mine.py"}, {"secrets.yaml"})


def test_a_link_to_an_ignored_folder_is_not_followed(project):
    write(project, {".gitignore": "private/", "private/keys.yaml": ""})
    (project / "settings").symlink_to("private")
    assert listing(take(project)[0] / "project") == ({"mine.py"}, {"private", "settings"})


def test_many_stray_files_do_not_keep_source_from_being_copied(project):
    source = {"src/models/net.py", "model.json", "conf/recipe/mine.yaml"}
    write(project, dict.fromkeys([*source, *(f"slurm-{n}.out" for n in range(500))], ""))
    assert listing(take(project)[0] / "project") == ({"mine.py", *source}, set())


def test_small_folders_of_data_beside_a_script_are_one_link_each(project):
    files = [f"data/{scene}/{name}" for scene in "ab" for name in ["meta.json", *range(40)]]
    write(project, dict.fromkeys([*files, "data/download.sh"], ""))
    assert listing(take(project)[0] / "project")[1] == {"data/a", "data/b"}


def test_a_folder_of_data_is_one_link(project):
    write(project, {f"flat/{n}.png": "" for n in range(600)} | {"flat/download.py": ""})
    write(project, {f"nested/{n % 9}/{n}.txt": "" for n in range(600)} | {"nested/README.md": ""})
    write(project, {f"library/{n}.png": "" for n in range(600)} | {"library/__init__.py": ""})
    snapshot, notices = take(project)
    assert listing(snapshot / "project") == ({"mine.py", "library/__init__.py"}, {"flat", "nested"})
    assert "library has too many files to link" in notices[0]


def test_source_folders_are_copied_and_outputs_and_environments_are_not(project):
    source = ["tuning/__init__.py", "tuning/sweep.json", "tools/run.json", "tools/a.py"]
    source += ["conf/outputs/a.yaml", "deep/er/still/code.py"]
    others = ["outputs/a.py", "env/pyvenv.cfg", "env/a.py", "old/.launcher/x", "old/run.json"]
    write(project, dict.fromkeys([*source, *others], ""))
    assert listing(take(project)[0] / "project") == ({"mine.py", *source}, set())


def test_snapshot_freezes_a_symlinked_folder(project, tmp_path):
    write(tmp_path, {"common/nets/__init__.py": "WORD = 'submitted'"})
    for name in ("common", "again"):
        (project / name).symlink_to(tmp_path / "common")
    (tmp_path / "common" / "loop").symlink_to(project)
    snapshot, _ = take(project)
    write(tmp_path, {"common/nets/__init__.py": "WORD = 'edited'"})
    assert [imported(snapshot, f"{name}.nets") for name in ("common", "again")] == ["submitted"] * 2


def install_editable(root, site, monkeypatch):
    origin = json.dumps({"url": root.as_uri(), "dir_info": {"editable": True}})
    info = {"METADATA": "Name: theirs", "direct_url.json": origin}
    write(site / "theirs-1.dist-info", info)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "path", [*sys.path, str(root)])


def test_snapshot_freezes_an_editable_install(project, tmp_path, monkeypatch):
    beside = "import pathlib; WORD = (pathlib.Path(__file__).parents[1] / 'word.bin').read_text()"
    root = tmp_path / "library"
    write(root, {"theirs/__init__.py": beside, "word.bin": "submitted", "json/__init__.py": "1/0"})
    install_editable(root, tmp_path / "site", monkeypatch)
    snapshot, _ = take(project)
    write(root, {"theirs/__init__.py": "WORD = 'edited'"})
    assert imported(snapshot, "theirs") == "submitted"
    assert not list(snapshot.glob("editable/*/json"))  # it would hide Python's own


def test_an_editable_install_that_is_too_large_is_linked_with_a_notice(
    project, tmp_path, monkeypatch
):
    write(tmp_path / "library", {"theirs/__init__.py": "WORD = 'live'" + " " * 2000})
    install_editable(tmp_path / "library", tmp_path / "site", monkeypatch)
    monkeypatch.setattr(limits, "SNAPSHOT_BYTES", 1000)
    snapshot, notices = take(project)
    assert imported(snapshot, "theirs") == "live" and "theirs is too large" in notices[0]

"""The manual against the product: its reference, its links, and every command in an `sh` block."""

import re
import shlex

import pytest
import yaml
from harness import ROOT, importable

from runner.config import identity, schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_has_every_key_as_it_is_declared():
    groups, keys = (ROOT / "docs/config.md").read_text().split("## General")
    options = {
        group: set(re.findall(r"`(\w+)`", cell)) for group, cell in re.findall(r"\| `(\w+)` \| (.*?) \|", groups)
    }
    shipped = [folder for folder in (ROOT / "conf").iterdir() if list(folder.glob("*.yaml"))]
    assert options == {folder.name: {file.stem for file in folder.glob("*.yaml")} for folder in shipped}

    fields = [*schema.declared(), *schema.declared(schema.Phase, "phases.NAME.")]
    declared = {
        name: (each.metadata["default"], each.metadata["meaning"])
        for name, each in fields
        if "default" in each.metadata
    }
    rows = re.findall(r"\| `([\w.]+)` \| `(.*?)` \| (.*) \|", keys)
    assert {key: (yaml.safe_load(default), meaning) for key, default, meaning in rows} == declared


def test_the_keys_that_resume_accepts():
    rows = re.findall(r"\| (?:hardware|logging|length) \| ([^;|]*)", (ROOT / "docs/checkpoints.md").read_text())
    listed = tuple(re.findall(r"`(.*?)`", "".join(rows)))
    assert {name for name, _ in schema.declared() if identity.under(name, listed)} == set(identity.FREE) - {"out"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", file.read_text(), re.M)
            ]


@pytest.mark.parametrize("page", [page for page in PAGES if "```sh" in page.read_text()], ids=lambda page: page.name)
def test_commands(project, page):
    """Blocks that begin with a file's name are written, and commands are run, in the page's order."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S):
        if named := re.match(r"# (\S+\.(py|yaml))\n", block):
            project.write(named[1], block)
        for line in block.splitlines() if language == "sh" else []:
            if "optuna" not in line or importable("optuna"):
                assert line.startswith("python -m runner")
                project.run(*shlex.split(line)[3:])

"""docs/api.md is what scripts/api_reference.py writes, and it has all that the manual offers."""

import re
import runpy

import pytest
from support import ROOT

import drl


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "scripts" / "api_reference.py")


def test_the_page_is_up_to_date(script):
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()  # pytest's own diff would be slow
    assert is_current, "Run: python scripts/api_reference.py"


def test_the_page_has_every_name_that_the_examples_import(script):
    offered = {f"drl.{name}" for name in drl.__all__}
    for file in [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]:
        for module, names in re.findall(r"^from (drl\S*) import (.+)", file.read_text(encoding="utf-8"), re.MULTILINE):
            offered |= {f"{module}.{name}" for name in names.split(", ")}
    listed = {entry.split()[0] for entries in script["CONTENTS"].values() for entry in entries}
    modules = {name.rpartition(".")[0] for name in listed}
    assert offered - listed - modules == set()


@pytest.mark.parametrize(
    ("docstring", "complaint"),
    [
        ("", "has no docstring"),
        ("Loads from `path` to a `device`.", "disagree about imports"),
        ("Loads.\n\nArgs:\n    path, device, imports: These.\n    removed: Gone.", "disagree about removed"),
    ],
)
def test_a_docstring_must_match_the_signature(script, docstring, complaint):
    with pytest.raises(SystemExit, match=complaint):
        script["require_described"]("drl.load", docstring, script["find"]("drl", "load"))

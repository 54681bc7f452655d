"""The benchmarks page shows what its command stored, and has a place for each row."""

import importlib

import pytest
from support import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmark")


def test_the_page_has_every_row_and_only_stored_results(benchmark_script):
    stored, page = benchmark_script.stored, PAGE.read_text(encoding="utf-8")
    assert stored.filled(page, stored.read()) == page
    rows = set(benchmark_script.rows("cpu")) - set(benchmark_script.scores.FAST_ROWS)
    assert sorted(stored.names_on(page)) == sorted(rows)


def test_a_result_replaces_only_its_own_cells(benchmark_script, tmp_path):
    (tmp_path / "benchmarks.json").write_text("{}")
    (page := tmp_path / "benchmarks.md").write_text("| `a` | Work | old | old |\n| `b` | More | | |\n| `c` | 1 | 2 |\n")
    benchmark_script.stored.add("a", "\n  1 s\n  2 s", {"machine": "Mine"}, tmp_path)
    assert page.read_text() == "| `a` | Work | 1 s<br>2 s | Mine |\n| `b` | More | Not measured |  |\n| `c` | 1 | 2 |\n"

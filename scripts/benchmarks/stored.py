"""The results that the manual shows: docs/benchmarks.json, and the cells of docs/benchmarks.md that repeat it."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[2] / "docs"
_TABLE_ROW = re.compile(r"^\| `(?P<name>[\w -]+)` \| (?P<work>[^|]+) \|[^|]*\|[^|]*\|$", re.MULTILINE)


def read(docs: Path = DOCS) -> dict[str, Any]:
    return json.loads((docs / "benchmarks.json").read_bytes())


def names_on(page: str) -> list[str]:
    return [row["name"] for row in _TABLE_ROW.finditer(page)]


def filled(page: str, results: dict[str, Any]) -> str:
    """Each table of four columns has a row's name, its work, its result and its machine."""

    def fill(row: re.Match[str]) -> str:
        found = results.get(row["name"])
        cells = ["<br>".join(found["result"]), found["machine"]] if found else ["Not measured", ""]
        return f"| `{row['name']}` | {row['work']} | {' | '.join(cells)} |"

    return _TABLE_ROW.sub(fill, page)


def add(name: str, printed: str, machine: dict[str, Any], docs: Path = DOCS) -> None:
    lines = [line.strip() for line in printed.strip().splitlines()]
    results = read(docs) | {name: {"result": lines, **machine, "date": date.today().isoformat()}}
    text = json.dumps(dict(sorted(results.items())), indent=1, ensure_ascii=False)
    (docs / "benchmarks.json").write_text(text + "\n", encoding="utf-8")
    page = docs / "benchmarks.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")

"""Writes docs/api.md from the docstrings. Run it after changing a docstring or a signature that CONTENTS lists.

It reads the source and imports nothing, so the page does not depend on the version of Python or of any library.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
WIDTH = 116

INTRODUCTION = """\
# API reference

Every class and call that the manual offers. [Python](python.md) and [extending](extending.md) have examples, and
[settings](settings.md) lists the hyperparameters. A step is one action in one environment. Shapes are in square
brackets, such as [batch, action]. `python scripts/api_reference.py` writes this page from the docstrings."""

# Each entry is a name as users import it, and then those of its members that the page shows. `__init__` marks a class
# that users construct.
CONTENTS = {
    "Training and playing": [
        "drl.train",
        "drl.resume",
        "drl.load",
        "drl.evaluate",
        "drl.make_env",
        "drl.watch",
        "drl.export",
        "drl.report",
        "drl.sweep",
        "drl.UserError",
    ],
    "Policies, runs and results": [
        "drl.Policy act act_batch reset value q_values probabilities encode_batch save",
        "drl.Run history plot",
        "drl.Evaluation mean std",
        "drl.Event policy log call_envs stop",
        "drl.core.records.Episode",
        "drl.Report",
        "drl.Sweep",
    ],
    "Networks": [
        "drl.nets.Encoder",
        "drl.envs.Spaces __init__ split",
        "drl.nets.Flatten __init__",
        "drl.nets.MLP __init__",
        "drl.nets.ConvEncoder __init__",
        "drl.nets.PolicyNetwork predict",
        "drl.nets.QNetwork __init__",
        "drl.nets.ActorCriticNetwork __init__",
        "drl.nets.TwinCriticNetwork __init__",
        "drl.nets.TargetNetwork __init__ sync",
        "drl.nets.RunningMoments __init__ observe",
    ],
    "Algorithms": [
        "drl.algorithms.Algorithm build_network initial_network build_trainer schedule",
        "drl.algorithms.DeepAlgorithm build_encoder build_optimizer first_learning_rate agent_arguments",
        "drl.algorithms.ReplayAlgorithm build_agent",
        "drl.algorithms.DQNAlgorithm",
        "drl.algorithms.SACAlgorithm",
        "drl.algorithms.TD3Algorithm",
        "drl.algorithms.RolloutAlgorithm build_agent",
        "drl.algorithms.ActorCriticAlgorithm",
        "drl.algorithms.A3CAlgorithm",
        "drl.algorithms.PQNAlgorithm",
        "drl.algorithms.Section",
        "drl.algorithms.ScheduleSetting",
        "drl.algorithms.ReplayUpdateSettings",
        "drl.algorithms.Resources",
        "drl.algorithms.Trainer",
    ],
    "Agents": [
        "drl.agents.Agent __init__ before_update log state_dict load_state_dict",
        "drl.agents.ReplayAgent act explore update after_update",
        "drl.core.records.Transitions",
        "drl.agents.DQN __init__ act update auxiliary_losses",
        "drl.agents.EpsilonGreedy __init__",
        "drl.agents.TwinCriticAgent __init__ update auxiliary_losses",
        "drl.agents.SAC __init__",
        "drl.agents.TD3 __init__",
        "drl.agents.RolloutAgent __init__ choose prepare update auxiliary_losses after_update",
        "drl.core.records.Experience",
        "drl.agents.ActorCritic __init__",
        "drl.agents.PQN __init__",
    ],
    "Optimisers and schedules": [
        "drl.nets.Optimizer __init__ gradients step set_learning_rate",
        "drl.nets.SGD __init__",
        "drl.nets.Adam __init__",
        "drl.nets.AdamW __init__",
        "drl.nets.RAdam __init__",
        "drl.nets.RMSProp __init__",
        "drl.nets.CentredRMSProp __init__",
        "drl.agents.descent.descend",
        "drl.core.schedules.constant",
        "drl.core.schedules.linear",
        "drl.core.schedules.exponential",
        "drl.core.schedules.piecewise",
    ],
    "Parts of a training loop": [
        "drl.envs.AtariEnv __init__",
        "drl.envs.AtariVector __init__ reset step send recv",
        "drl.core.records.TimeStep",
        "drl.envs.ResumableEnvs __init__",
        "drl.memory.FrameStack __init__ push",
        "drl.memory.Replay __init__ add ready sample",
        "drl.memory.Rollout __init__",
        "drl.ops.masks.epsilon_greedy",
        "drl.loops.Loop",
        "drl.loops.ReplayLoop __init__",
        "drl.loops.RolloutLoop __init__",
    ],
    "Planning and tables": [
        "drl.solve",
        "drl.teaching.solving.Plan plot",
        "drl.show",
        "drl.core.mdp.FiniteMDP from_arrays from_env",
        "drl.planning.value_iteration",
        "drl.planning.policy_iteration",
        "drl.planning.policy_evaluation",
        "drl.planning.Solution",
    ],
}

_TABLE_HEADINGS = {"Args:": "Argument", "Attributes:": "Attribute"}


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    docstring: str


@cache
def read_module(module: str) -> ast.Module | None:
    path = ROOT.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8")) if file.is_file() else None


@cache
def find(module: str, name: str) -> Definition | None:
    """Follows imports to the name's definition. It gives None for a name from outside drl."""
    if (tree := read_module(module)) is None:
        return None
    body = tree.body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return Definition(module, node, ast.get_docstring(node) or "")
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return Definition(module, node, following.value.value if isinstance(following, ast.Expr) else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(node.module, name)
    return None


def bases_of(owner: Definition) -> list[Definition]:
    """Those that drl defines."""
    names = (base.id for base in getattr(owner.node, "bases", ()) if isinstance(base, ast.Name))
    return [base for name in names if (base := find(owner.module, name))]


def find_member(owner: Definition, name: str) -> Definition | None:
    for node in owner.node.body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return Definition(owner.module, node, ast.get_docstring(node) or "")
    return next(filter(None, (find_member(base, name) for base in bases_of(owner))), None)


def parameters(function: Definition) -> Iterator[tuple[str, str]]:
    """Each name, and how a signature shows it. Annotations are left out, since most are drl's own aliases."""
    arguments = function.node.args

    def with_default(argument: ast.arg, default: ast.expr | None) -> tuple[str, str]:
        return argument.arg, argument.arg + (f"={ast.unparse(default)}".replace("'", '"') if default else "")

    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield with_default(argument, default)
    if arguments.vararg:
        yield arguments.vararg.arg, f"*{arguments.vararg.arg}"
    elif arguments.kwonlyargs:
        yield "", "*"
    yield from map(with_default, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield arguments.kwarg.arg, f"**{arguments.kwarg.arg}"


def signature(name: str, function: Definition) -> str:
    call = f"{name}({', '.join(shown for _, shown in parameters(function))})"
    lines = textwrap.wrap(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(["```python", *lines, "```"])


def table_rows(paragraph: str) -> Iterator[tuple[list[str], str]]:
    """The names and the text of each entry under `Args:` or `Attributes:`."""
    for entry in re.split(r"\n    (?=\S)", paragraph)[1:]:
        names, _, text = entry.partition(": ")
        yield names.split(", "), " ".join(text.split())


def markdown(docstring: str) -> Iterator[str]:
    # Outside code, the star of a shape such as [N, *shape] would start italics.
    escaped = re.sub(r"(`[^`]*`)|\*", lambda match: match[1] or r"\*", docstring)
    for paragraph in escaped.split("\n\n"):
        if heading := _TABLE_HEADINGS.get(paragraph.partition("\n")[0]):
            rows = (f"| `{'`, `'.join(names)}` | {text} |" for names, text in table_rows(paragraph))
            yield "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])
        else:
            yield paragraph


def require_described(name: str, docstring: str, function: Definition | None) -> None:
    """Each argument must be under `Args:`, or in code quotes in the text. `Args:` must have no others."""
    if not docstring:
        raise SystemExit(f"{name} has no docstring.")
    if function is None:
        return
    arguments = {argument for argument, _ in parameters(function) if argument}
    tables = (paragraph for paragraph in docstring.split("\n\n") if paragraph.startswith("Args:"))
    listed = {each for table in tables for names, _ in table_rows(table) for each in names}
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", docstring))))
    if wrong := (arguments - (listed or quoted)) | (listed - arguments):
        raise SystemExit(f"The docstring and the signature of {name} disagree about {', '.join(sorted(wrong))}.")


def title_of(name: str) -> str:
    """Anchors ignore case, so the word "class" also keeps `drl.Report` apart from `drl.report`."""
    found = find(*name.rsplit(".", 1))
    return f"class {name}" if found and isinstance(found.node, ast.ClassDef) else name


def link(name: str) -> str:
    anchor = title_of(name).replace(".", "").replace(" ", "-").lower()
    return f"[`{name.rpartition('.')[2]}`](#{anchor})"


def entry_blocks(entry: str, links: dict[str, str]) -> Iterator[str]:
    name, *members = entry.split()
    module, _, short_name = name.rpartition(".")
    if (found := find(module, short_name)) is None:
        raise SystemExit(f"{name} does not exist.")
    function = found if isinstance(found.node, ast.FunctionDef) else None
    if "__init__" in members:
        function = find_member(found, members.pop(members.index("__init__")))
    require_described(name, found.docstring, function)
    yield f"### {title_of(name)}"
    if function:
        yield signature(short_name, function)
    description = list(markdown(found.docstring))
    for base in listed_bases(found, links):
        description[0] += f"\nIt subclasses {base}."
    yield from description
    for member in members:
        yield from member_blocks(found, member)


def listed_bases(owner: Definition, links: dict[str, str]) -> Iterator[str]:
    """Links to the nearest bases that the page shows."""
    for base in bases_of(owner):
        yield from [links[base.node.name]] if base.node.name in links else listed_bases(base, links)


def member_blocks(owner: Definition, member: str) -> Iterator[str]:
    name = f"{owner.node.name}.{member}"
    if (found := find_member(owner, member)) is None:
        raise SystemExit(f"{name} does not exist.")
    require_described(name, found.docstring, found)
    yield f"#### {name}"
    if not any(ast.unparse(decorator).endswith("property") for decorator in found.node.decorator_list):
        yield signature(member, found)
    yield from markdown(found.docstring)


def page() -> str:
    names = {title: [entry.split()[0] for entry in entries] for title, entries in CONTENTS.items()}
    links = {name.rpartition(".")[2]: link(name) for section in names.values() for name in section}
    index = [f"| {title} | {', '.join(map(link, section))} |" for title, section in names.items()]
    blocks = [INTRODUCTION, "\n".join(["| Subject | Names |", "|---|---|", *index])]
    for title, entries in CONTENTS.items():
        blocks += [f"## {title}", *(block for entry in entries for block in entry_blocks(entry, links))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")

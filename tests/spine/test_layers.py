"""Imports run one way: the rows of the table in docs/architecture.md, and no cycle within a row."""

import ast
import re
from graphlib import TopologicalSorter

from tests.sweeps import ROOT
from tokensweep.source import PACKAGE


def test_imports_follow_the_documented_layers():
    table = (ROOT / "docs/architecture.md").read_text().split("| Packages | Hold |")[1].split("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.strip().splitlines()]
    layer = {name: number for number, row in enumerate(rows) for name in row}
    uses = {name: set() for name in layer}
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*.py")):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        modules = (
            node.module or ""
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        )
        uses[own] |= {module.split(".")[1] for module in modules if module.startswith("tokensweep.")} - {own}
    assert [(name, used) for name in uses for used in uses[name] if layer[used] > layer[name]] == []
    TopologicalSorter(uses).prepare()

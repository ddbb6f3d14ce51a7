"""Find the entries that a script is certain to read from the dict that it loads with `torch.load` to resume."""

import ast
import math
import re

from ckptfix.core.target import Command
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.branches import Branches
from ckptfix.targets.scripts.flag_values import Flags

_OPTIMIZER = re.compile(r"(?i)optim|(^|_)opt($|_)")


def of_resumes(command: Command | None) -> list[set[str]]:
    """Return the keys that each load reads whenever it runs. A load that never reads an optimizer is no resume."""
    flags = flag_values.of(command)
    found = []
    for node in flags.nodes:
        match node:
            case ast.Assign([ast.Name(variable)], ast.Call(function) as load) if ast.unparse(function) == "torch.load":
                branches = Branches(flags.nodes, [load])
                reads = _reads(variable, load, branches, flags)
                if any(map(_OPTIMIZER.search, reads.values())):
                    found.append({key for read, key in reads.items() if [] in branches.ways_to(read)})
    return found


def _reads(variable: str, load: ast.Call, branches: Branches, flags: Flags) -> dict[ast.Subscript, str]:
    """Return each `variable["key"]` in the load's function with its key, or none if the dict may be changed."""
    function = branches.function_of(load)
    nodes = [node for node in flags.nodes if branches.function_of(node) is function]
    end, reads = _next_store(variable, load, nodes), {}
    for node in (node for node in nodes if isinstance(node, ast.expr) and load.lineno <= node.lineno < end):
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(str(key)), ast.Load()) if name == variable:
                reads[node] = key
            case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name), "setdefault" | "update"):
                if name == variable:
                    return {}
    return reads


def _next_store(variable: str, load: ast.Call, nodes: list[ast.AST]) -> float:
    """Return the first line after the load on which the variable is given another value."""
    stores = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return min((node.lineno for node in stores if node.id == variable and node.lineno > load.lineno), default=math.inf)

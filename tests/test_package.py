"""What importing the package does."""

import ast
import graphlib

from tests.helpers import ROOT, python


def test_importing_the_library_leaves_the_process_alone():
    state = "(dict(os.environ), dict(jax.config.values), signal.getsignal(signal.SIGINT))"
    names = "[getattr(cl_jax, name) for name in cl_jax.__all__]"
    code = f"import os, signal, jax, flax.linen, optax; a = {state}; import cl_jax; {names}; print(a == {state})"
    assert python("-c", code).stdout == "True\n"


def imports_of(path, modules):
    """Return our modules that a file imports, also inside functions, but not only for its annotations."""
    found = set()
    nodes = [ast.parse(path.read_text("utf-8"))]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in modules else node.module for name in inner}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)
    return found & modules.keys()


def test_no_modules_import_each_other_in_a_circle():
    paths = ROOT.glob("cl_jax/**/*.py")
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {name: imports_of(path, modules) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises an error that names any circle.
    assert "cl_jax.training.step" in graph["cl_jax.training.trainer"] and len(order) == len(modules)

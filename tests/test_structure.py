"""The rules of docs/architecture.md that can be read from the source. import-linter checks the layers."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import gradvalve as gv
from gradvalve._torch import patches

pytestmark = pytest.mark.cpu_only

ROOT = Path(gv.__file__).parent
MODULES = {
    ".".join(("gradvalve", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("*.py")
}
PYTHONS_OWN = {"_replace", "_fields", "_exit"}  # Public, despite the underscore.


UNDOING = {"end", "_let_child_be_terminated"}  # These put a signal handler back.


def imports_of(tree):
    """Those inside functions and those for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (path if path in MODULES else node.module for path in paths)


def package_of(module):
    return module.split(".")[:2][-1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_there_is_no_import_cycle():
    graph = {name: MODULES.keys() & set(imports_of(tree)) for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 100


def test_no_check_knows_another():
    checks = {name for name in MODULES if re.fullmatch(r"gradvalve\.diagnosis\.checks\.[a-z]\w*", name)}
    assert len(checks) > 5
    assert not [name for name, tree in MODULES.items() if checks.intersection(imports_of(tree))]


def test_no_package_uses_the_private_names_of_another_or_of_pytorch():
    own, used = {}, set()
    for module, tree in MODULES.items():
        names = own.setdefault(package_of(module), set(PYTHONS_OWN))
        for node in ast.walk(tree):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    used.add((module, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    names.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                paths = {f"{node.module}.{alias.name}": alias.name for alias in node.names}
                used |= {
                    (module, name) for path, name in paths.items() if is_private(name) and path not in MODULES
                }
                if not node.module.startswith("gradvalve"):
                    used |= {(module, part) for part in node.module.split(".") if is_private(part)}
    assert len(used) > 50
    assert not [(m, name) for m, name in used if package_of(m) != "_torch" and name not in own[package_of(m)]]


def test_every_patch_and_every_read_of_the_call_stack_is_listed():
    listed = set(re.findall(r"^    (\w+) ", patches.__doc__, re.MULTILINE))
    listed |= set(
        re.findall(r"^(\w+)  +\S", patches.__doc__, re.MULTILINE)
    )  # Python 3.13 dedents docstrings.
    functions = [
        node for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)
    ]
    marks = re.compile(r"\b(Patch|call_stack|signal\.signal)\(|sys\.(meta_path|modules\[.*\] =)")
    found = [
        function
        for function in functions
        if function.name != "call_stack" and marks.search(ast.unparse(function))
    ]
    inner = {id(node) for function in found for node in ast.walk(function) if node is not function}
    assert {function.name for function in found if id(function) not in inner} - UNDOING <= listed
    assert listed <= {function.name for function in functions}
    others = (ast.unparse(tree) for name, tree in MODULES.items() if name != patches.__name__)
    assert not [
        text for text in others if re.search(r"_getframe|currentframe|walk_stack|f_back|inspect\.stack", text)
    ]

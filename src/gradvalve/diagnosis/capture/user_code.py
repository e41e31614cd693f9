"""Static analysis of the user's code: whether a result is discarded, or a number feeds the loss.

After `item()` or `numpy()` there is no tensor to track. So the value is followed from variable to variable in the
function that took it out, then in the callers that it is returned to, and by its name if it is kept in an attribute.
"""

import ast
import functools
import linecache
from collections.abc import Iterable, Iterator

from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.findings import Line

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


def feeds_loss(stack: Stack, in_graph: set[Line]) -> bool:
    """Whether the value made at `stack` is used by one of the lines, callers included, that built the loss's graph."""
    for depth, line in enumerate(stack):
        scope = _scope_of(line)
        statements = list(_statements(scope))
        reached = [statement for statement in statements if line.number in _span(statement)]
        for statement in reached:
            reached += [x for x in statements if x not in reached and _feeds(statement, x, statements)]
        # A module's forward may leave a term of the loss in an attribute.
        kept = _attributes(reached, ast.Store) if getattr(scope, "name", "") == "forward" else None
        if kept and kept & _attributes(_statements_at(in_graph), ast.Load):
            return True
        # A caller's line may be in the graph just because of the call, so it counts only if it assigns.
        is_assigned = reached and isinstance(reached[0], ast.Assign)
        used = reached[1:] if depth and not is_assigned else reached
        if any(Line(line.file, number) in in_graph for statement in used for number in _span(statement)):
            return True
        if not any(isinstance(statement, ast.Return) for statement in reached):
            break
    return False


def _feeds(writer: ast.stmt, reader: ast.stmt, statements: list[ast.stmt]) -> bool:
    """Whether the reader uses a name that the writer set, and that nothing in between has set anew."""
    names = (set(_written(writer)) - _own_names(writer)) & (_names(reader, ast.Load) - _own_names(reader))
    for other in statements if names else ():
        if reader.lineno < writer.lineno:
            # The reader is in the next turn of a loop. A statement that is indented less may be outside it.
            overwrites = other.lineno < reader.lineno and other.col_offset >= reader.col_offset
        else:
            # A statement that is indented more may be in a branch that does not run.
            is_between = writer.lineno < other.lineno <= reader.lineno
            overwrites = is_between and other.col_offset <= reader.col_offset
        if overwrites and other is not reader and isinstance(other, ast.Assign):
            names -= {name for target in other.targets for name in _names(target, ast.Store)}
    return bool(names)


def _attributes(statements: Iterable[ast.stmt], use: type) -> set[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    methods = [node.func for node in nodes if isinstance(node, ast.Call)]
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and node not in methods)
    return {node.attr for node in attributes if isinstance(node.ctx, use)}


def _statements_at(lines: set[Line]) -> Iterator[ast.stmt]:
    for line in lines:
        yield from (x for x in _statements(_scope_of(line)) if line.number in _span(x))


def is_discarded(line: Line, function: str) -> bool:
    """Whether this line is a bare call of the function, whose result goes nowhere."""
    bare = next((x.value for x in _statements_at({line}) if isinstance(x, ast.Expr)), None)
    return isinstance(bare, ast.Call) and ast.unparse(bare.func).endswith(function)


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _scope_of(line: Line) -> ast.AST:
    tree = _parsed("".join(linecache.getlines(line.file)))
    scopes = [node for node in ast.walk(tree) if isinstance(node, _SCOPES) and line.number in _span(node)]
    return scopes[-1] if scopes else tree


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """The simple statements outside nested scopes. A `for` header counts as an assignment in its body."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, _SIMPLE):
            yield child
        elif not isinstance(child, _SCOPES):
            if isinstance(child, ast.For):
                header = ast.copy_location(ast.Assign([child.target], child.iter), child.iter)
                header.col_offset = child.body[0].col_offset
                yield header
            yield from _statements(child)


def _span(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _names(tree: ast.AST, use: type) -> set[str]:
    named = (node for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Attribute)))
    return {ast.unparse(node) for node in named if isinstance(node.ctx, use)}


def _own_names(statement: ast.stmt) -> set[str]:
    """The variables of its comprehensions."""
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    return {name for loop in loops for name in _names(loop.target, ast.Store)}


def _written(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, (ast.Tuple, ast.List)):
            yield ast.unparse(node.value if isinstance(node, ast.Subscript) else node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend", "insert"):
            yield ast.unparse(node.func).rpartition(".")[0]

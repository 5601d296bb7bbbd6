"""Read the lines of a layer's forward: which variables they use, and whether they have a shape that is known.

A *child* is whatever is called as `self.name(...)`. Nothing here changes a line.
"""

import ast
from collections.abc import Sequence

ROTATION = "apply_rotary_pos_emb"
SHAPE_ONLY = ("shape", "size", "device")

Lines = list[ast.stmt]


def is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def reads_of(name: str, *trees: ast.AST) -> int:
    """Counts the reads of a variable. `name += ...` is one."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    in_place = sum(isinstance(node, ast.AugAssign) and is_name(node.target, name) for node in nodes)
    return in_place + sum(is_name(node, name) and not isinstance(node.ctx, ast.Store) for node in nodes)  # type: ignore[attr-defined]


def binds(name: str, line: ast.stmt) -> bool:
    match line:
        case ast.Assign([ast.Tuple(targets)]) | ast.Assign(targets):
            return any(is_name(target, name) for target in targets)
    return False


def is_dead(name: str, rest: Sequence[ast.stmt]) -> bool:
    """Whether these lines never read the value that `name` has before them."""
    for line in rest:
        if reads_of(name, line):
            return False
        if binds(name, line):
            break
    return True


def child_of(node: ast.AST) -> str | None:
    """Matches `self.name(...)`, and returns the name."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), name)):
            return name
    return None


def child_on(variable: str, node: ast.AST) -> str | None:
    """Matches `self.name(variable)`, and returns the name."""
    match node:
        case ast.Call(args=[ast.Name(given)], keywords=[]) if given == variable:
            return child_of(node)
    return None


def update_in(line: ast.stmt) -> tuple[str, str] | None:
    """Matches `x = self.name(x)`, and returns `(x, name)`."""
    match line:
        case ast.Assign([ast.Name(variable)], value) if child := child_on(variable, value):
            return variable, child
    return None


def two_updates(lines: Sequence[ast.stmt]) -> tuple[str, str, str] | None:
    """Matches `x = self.first(x); x = self.second(x)`, and returns `(x, first, second)`."""
    match [update_in(line) for line in lines[:2]]:
        case [(variable, first), (again, second)] if again == variable:
            return variable, first, second
    return None


def entry_in(lines: Sequence[ast.stmt]) -> tuple[str, str, str] | None:
    """Matches `residual = h; h = self.norm(h)`, and returns `(residual, h, norm)`."""
    match lines:
        case [ast.Assign([ast.Name(residual)], ast.Name(stream)), second, *_] if residual != stream:
            if (update := update_in(second)) and update[0] == stream:
                return residual, *update
    return None


def is_only_an_operand(name: str, lines: Lines) -> bool:
    """Whether only operators such as `+` read it, apart from its shape and a reshaping for a router.

    Our op returns it as a view, which may not be changed in place.
    """
    reads = 0
    for node in (node for line in lines for node in ast.walk(line)):
        match node:
            case ast.BinOp(left, _, right):
                reads += is_name(left, name) + is_name(right, name)
            case ast.Attribute(value, attribute) if attribute in (*SHAPE_ONLY, "reshape"):
                reads += is_name(value, name)
    return reads == reads_of(name, *lines)


def sole_reader(name: str, lines: Sequence[ast.stmt]) -> tuple[str, str | None] | None:
    """Returns `(child, keyword)` if the first line gives `name` to one child and nothing else reads it.

    The keyword is None if it is the child's first positional argument.
    """
    match lines:
        case [ast.Assign(value=ast.Call() as call) as line, *rest] if child := child_of(call):
            keywords: list[str | None] = [None] if call.args and is_name(call.args[0], name) else []
            keywords += [each.arg for each in call.keywords if each.arg and is_name(each.value, name)]
            if keywords and reads_of(name, line) == 1 and (binds(name, line) or is_dead(name, rest)):
                return child, keywords[0]
    return None


def exit_in(lines: Sequence[ast.stmt], residual: str) -> tuple[str, str] | None:
    """Matches `out, ... = self.child(...); h = residual + out` if nothing else reads `out`. Returns `(out, h)`."""
    match lines:
        case [
            ast.Assign([ast.Name(output) | ast.Tuple([ast.Name(output), *_])], call),
            ast.Assign([ast.Name(stream)], ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right))),
            *rest,
        ] if child_of(call) and output != residual and {left, right} == {output, residual}:
            if stream == output or is_dead(output, rest):
                return output, stream
    return None


def addends_of(node: ast.AST) -> set[str]:
    """Matches `a + b`, and returns the variables."""
    match node:
        case ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right)):
            return {left, right}
    return set()


def added_in(line: ast.stmt, stream: str, residual: str) -> str | None:
    """Matches `stream = residual + out`, as after an `if` that chose the layer, and returns `out`."""
    match line:
        case ast.Assign([ast.Name(target)], total) if target == stream and residual in addends_of(total):
            return min(addends_of(total) - {residual}, default=None)
    return None


def rotation_in(line: ast.stmt) -> list[str]:
    """Matches `q, k = apply_rotary_pos_emb(q, k, cos, sin)`, and returns the four variables."""
    match line:
        case ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Call(function, arguments, [])):
            names = [each.id for each in arguments if isinstance(each, ast.Name)]
            if is_name(function, ROTATION) and len(set(names)) == len(arguments) == 4 and names[:2] == [q, k]:
                return names
    return []


def lone_rotation_in(line: ast.stmt) -> list[str]:
    """Matches `x = apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)`, and returns the three variables."""
    match line:
        case ast.Assign([ast.Name(x)], ast.Call(function, arguments, [ast.keyword("unsqueeze_dim", ast.Constant(2))])):
            names = [each.id for each in arguments if isinstance(each, ast.Name)]
            if is_name(function, ROTATION) and len(set(names)) == len(arguments) == 3 and names[0] == x:
                return names
    return []


def before_transpose(node: ast.AST) -> ast.expr | None:
    """Matches `x.transpose(1, 2)`, and returns x."""
    match node:
        case ast.Call(ast.Attribute(x, "transpose"), [ast.Constant(1), ast.Constant(2)], []):
            return x
    return None


def heads_in(line: ast.stmt, variable: str) -> tuple[str, str] | None:
    """Matches `x = self.name(variable).view(shape).transpose(1, 2)`, and returns `(x, shape)`."""
    match line:
        case ast.Assign([ast.Name(x)], value):
            match before_transpose(value):
                case ast.Call(ast.Attribute(call, "view"), [ast.Name(shape)], []) if child_on(variable, call):
                    return x, shape
    return None


def is_idle(line: ast.stmt) -> bool:
    """Matches `x = x`."""
    match line:
        case ast.Assign([ast.Name(x)], value):
            return is_name(value, x)
    return False


def only_unpacks(line: ast.stmt, others: set[str]) -> bool:
    """Matches `cos, sin = angles`, if that names none of these other variables."""
    match line:
        case ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], ast.Name(both)):
            return others.isdisjoint([first, second, both])
    return False


def latest_assignments(lines: Lines) -> dict[str, ast.Assign]:
    """Returns each variable's `name = ...`, if no later one of these lines names that variable."""
    latest: dict[str, ast.Assign] = {}
    for line in lines:
        for node in ast.walk(line):
            if isinstance(node, ast.Name):
                latest.pop(node.id, None)
        match line:
            case ast.Assign([ast.Name(name)]):
                latest[name] = line
    return latest


def is_optional(name: str, line: ast.stmt) -> bool:
    """Matches `if other is not None:`, as around GPT-2's cross-attention. That test cannot read `name`."""
    match line:
        case ast.If(ast.Compare(ast.Name(tested), [ast.IsNot()], [ast.Constant(None)]), orelse=[]):
            return tested != name
    return False


def is_activation(node: ast.AST) -> bool:
    """Goes by the child's name. That only chooses where to look: the step checks what the child computes."""
    return is_plain_call(node, 1) and "act" in (child_of(node) or "")


def is_plain_call(node: ast.AST, count: int) -> bool:
    is_call = isinstance(node, ast.Call) and len(node.args) == count and not node.keywords
    return is_call and not any(isinstance(each, ast.Starred) for each in node.args)  # type: ignore[attr-defined]


def projections(forward: ast.FunctionDef, name: str) -> tuple[str, ...] | None:
    """Returns the children that are given the argument `name`, or None if anything else reads its values."""
    children = []
    for line in forward.body:
        reads = reads_of(name, line)
        for node in ast.walk(line):
            if (child := child_on(name, node)) is not None:
                children.append(child)
                reads -= 1
            elif isinstance(node, ast.Attribute) and is_name(node.value, name) and node.attr in SHAPE_ONLY:
                reads -= 1
        if reads:
            return None
        if binds(name, line):
            break
    return tuple(children)

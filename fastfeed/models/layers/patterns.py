"""Find the lines of a layer's forward that a kernel can take over, and turn them into calls of steps.py.

    residual = h                       residual, h = _steps.enter(self.norm, h, self.mlp, None)
    h = self.norm(h)
    h = self.mlp(h)                    h = _steps.call_deferring(self.mlp, h)
    h = residual + h                   h = _steps.apply_pending_residual(_steps.PendingResidual(residual, h))

    h = self.dense(h)
    h = self.dropout(h)                h = _steps.added_and_normed(self.dense, self.dropout, self.norm, h, residual)
    h = self.norm(h + residual)

    self.act(gate) * up                _steps.gated(layer=self.act, x=gate, up=up)
    self.act(self.fc(x))               _steps.activated(self.fc, self.act, x)
    apply_rotary_pos_emb(q, k, c, s)   _steps.rotated(apply_rotary_pos_emb, q, k, c, s)

    q = self.q_norm(q); k = ...        q, k, v = _steps.heads(apply_rotary_pos_emb, q, k, v, c, s, self.q_norm, ...)
    q, k = apply_rotary_pos_emb(...)

    q = self.q_norm(q)                 q = _steps.rotated_alone(apply_rotary_pos_emb, q, c, s, self.q_norm)
    q = apply_rotary_pos_emb(q, c, s, unsqueeze_dim=2)

    self.q(h), self.k(h)               _shared = _steps.project_together(h, self.q, self.k)
                                       _steps.project(self.q, h, _shared[0]), _steps.project(self.k, h, _shared[1])
    self.any_other(x)                  _steps.project(self.any_other, x)

    self.act(self.a(h)) * self.b(h)    _steps.projected_and_gated(self.act, h, self.a, self.b)

    q = self.q(h).view(shape).transpose(1, 2); k = ...; v = ...
    q, k, v = _steps.heads(...)        q, k, v = _steps.projected_heads(..., h, shape, (self.q, self.k, self.v), ...)

A step does what the original lines did if it does not know the layers that it is given. So all that is decided here is
whether any other line could see a value that a step holds back.
"""

import ast
import functools
import itertools
from enum import StrEnum
from typing import Any

from fastfeed.models.layers.matching import (
    ROTATION,
    Lines,
    added_in,
    addends_of,
    before_transpose,
    binds,
    child_of,
    child_on,
    entry_in,
    exit_in,
    heads_in,
    is_activation,
    is_idle,
    is_name,
    is_only_an_operand,
    is_optional,
    is_plain_call,
    latest_assignments,
    lone_rotation_in,
    only_unpacks,
    projections,
    reads_of,
    rotation_in,
    sole_reader,
    two_updates,
    update_in,
)

STEPS = "_steps"  # a keyword argument that a rewritten forward gains: the module of steps
DEFERS = "_defers"  # another: whether the caller will apply the last bias and dropout
SHARED = "_shared"  # a variable that it gains: the results of `project_together`
BRANCHING = (ast.IfExp, ast.BoolOp, ast.comprehension, ast.NamedExpr)


class Part(StrEnum):
    """What a kernel can take over, as `print(model)` names it."""

    BRANCH = "residual branches"
    ADD = "residual adds"
    ROTATION = "rotary embeddings"
    ACTIVATION = "activations"
    CONVOLUTION = "short convolutions"
    RMS_NORM = "RMS norms"
    LAYER_NORM = "layer norms"
    LORA = "LoRA layers"
    MERGED = "merged matmuls"
    FP8 = "fp8 matmuls"
    EXPERTS = "layers of experts"
    GELU = "gelu_new made one op each"


Site = tuple[Part, str]  # a place for a kernel, with the name of the child or of the global function there


def rewrite(forward: ast.FunctionDef, first_argument: str) -> tuple[list[Site], tuple[str, ...], bool]:
    """Changes `forward` in place.

    Returns what it found, the children that are computed together, and whether it has a tail or joined projections.
    """
    sites: list[Site] = []
    has_tail = _rewrite_tail(forward.body)
    _rewrite_residuals(forward.body, sites)
    _rewrite_norms_after_adds(forward.body, sites)
    _rewrite_activations(forward.body, sites)
    _rewrite_heads(forward.body, sites)
    _rewrite_lone_rotations(forward.body, sites)
    _Expressions(sites).visit(forward)
    together, is_joined = _rewrite_projections(forward, first_argument)
    return sites, together, has_tail or is_joined


def _line(text: str, like: ast.stmt) -> ast.stmt:
    """Parses a new line, and gives it the position of `like`, so that a traceback shows the original."""
    line = ast.parse(text).body[0]
    for node in ast.walk(line):
        ast.copy_location(node, like)
    return line


def _step(name: str, *args: ast.expr, **keywords: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(STEPS, ast.Load()), name, ast.Load())
    return ast.Call(function, list(args), [ast.keyword(*each) for each in keywords.items()])


def _rewrite_tail(lines: Lines) -> bool:
    """Rewrites a final `x = self.projection(x); x = self.dropout(x); return x, ...`. Returns whether it found one."""
    match two_updates(lines[-3:-1]), lines[-1]:
        case (x, projection, dropout), ast.Return(ast.Name(first) | ast.Tuple([ast.Name(first), *_])) if first == x:
            if reads_of(x, lines[-1]) == 1 and "drop" in dropout:
                text = f"{x} = {STEPS}.tail(self.{projection}, self.{dropout}, {x}, {DEFERS})"
                lines[-3:-1] = [_line(text, lines[-3])]
                return True
    return False


def _rewrite_residuals(lines: Lines, sites: list[Site]) -> None:
    """Rewrites the start and the end of each residual branch. A sum stays pending if the next norm can take it."""
    entries = {at: entry_in(lines[at:]) for at in range(len(lines))}
    entries = {at: entry for at, entry in entries.items() if entry and is_only_an_operand(entry[0], lines)}
    rewritten: Lines = []
    residual = None
    at = 0
    while at < len(lines):
        rest = lines[at + 2 :]
        if entry := entries.get(at):
            residual, stream, norm = entry
            reader = sole_reader(stream, rest)
            to_whom = f", self.{reader[0]}, {reader[1]!r}" if reader else ""
            sites.append((Part.BRANCH, norm))
            text = f"{residual}, {stream} = {STEPS}.enter(self.{norm}, {stream}{to_whom})"
            rewritten.append(_line(text, lines[at + 1]))
            at += 2
        elif residual and (found := exit_in(lines[at:], residual)):
            output, stream = found
            line: Any = lines[at]
            line.value.func, line.value.args = _step("call_deferring").func, [line.value.func, *line.value.args]
            rewritten += line, _line(f"{stream} = {STEPS}.PendingResidual({residual}, {output})", lines[at + 1])

            optional: list[Any] = list(itertools.takewhile(functools.partial(is_optional, stream), rest))
            following = entries.get(at + 2 + len(optional))
            apply = _line(f"{stream} = {STEPS}.apply_pending_residual({stream})", lines[at + 1])
            if following and following[1] == stream:
                for branch in optional:
                    branch.body.insert(0, apply)
            else:
                rewritten.append(apply)
            at += 2
        elif residual and (following := entries.get(at + 1)) and (added := added_in(lines[at], following[1], residual)):
            rewritten.append(_line(f"{following[1]} = {STEPS}.PendingResidual({residual}, {added})", lines[at]))
            at += 1
        else:
            rewritten.append(lines[at])
            at += 1
    lines[:] = rewritten


def _rewrite_norms_after_adds(lines: Lines, sites: list[Site]) -> None:
    """Rewrites each `x = self.projection(x); x = self.dropout(x); x = self.norm(x + residual)`."""
    for at in range(len(lines)):
        match two_updates(lines[at:]), lines[at + 2 :]:
            case (x, projection, dropout), [
                ast.Assign([ast.Name(target)], ast.Call(args=[total], keywords=[]) as call),
                *_,
            ]:
                addends = addends_of(total) - {x}
                if target == x and (norm := child_of(call)) and len(addends) == 1 and reads_of(x, total):
                    sites.append((Part.BRANCH, norm))
                    layers = f"self.{projection}, self.{dropout}, self.{norm}"
                    text = f"{x} = {STEPS}.added_and_normed({layers}, {x}, {addends.pop()})"
                    lines[at : at + 3] = [_line(text, lines[at])]


def _rewrite_heads(lines: Lines, sites: list[Site]) -> None:
    """Rewrites `q, k = rotation(q, k, cos, sin)` if the values are ready by then. It takes over both heads' norms."""
    for at, line in enumerate(lines):
        if not (names := rotation_in(line)):
            continue
        query, key, cos, sin = names
        latest = latest_assignments(lines[:at])
        values = [name for name, each in latest.items() if name not in names and before_transpose(each.value)]
        if len(values) != 1:
            continue
        norms, by_token = _take_out_norms([latest.get(query), latest.get(key)])
        sites.append((Part.ROTATION, ROTATION))
        heads = f"{query}, {key}, {values[0]}"
        arguments = ", ".join([ROTATION, heads, cos, sin, *(f"self.{norm}" for norm in norms)])
        lines[at] = _line(f"{heads} = {STEPS}.heads({arguments}, by_token={by_token})", line)
    lines[:] = [line for line in lines if not is_idle(line)]  # as `q = self.q_norm(q)` has become


def _rewrite_lone_rotations(lines: Lines, sites: list[Site]) -> None:
    """Rewrites each rotation of one tensor, in any branch. It takes over a norm in the line before."""
    for at in reversed(range(len(lines))):
        match lines[at : at + 1]:
            case [ast.If(_, body, orelse)]:
                _rewrite_lone_rotations(body, sites)
                _rewrite_lone_rotations(orelse, sites)
            case [line] if names := lone_rotation_in(line):
                update = update_in(lines[at - 1]) if at else None
                norms = [f"self.{update[1]}"] if update and update[0] == names[0] and "norm" in update[1] else []
                sites.append((Part.ROTATION, ROTATION))
                text = f"{names[0]} = {STEPS}.rotated_alone({', '.join([ROTATION, *names, *norms])})"
                lines[at - len(norms) : at + 1] = [_line(text, line)]


def _take_out_norms(lines: list[Any]) -> tuple[list[str], bool]:
    """Takes the call out of each `x = self.norm(...)`, or each `x = self.norm(...).transpose(1, 2)`, if all are so.

    Returns the norms' names, and whether they stood before a transpose.
    """
    if None in lines:
        return [], False
    by_token = all(before_transpose(line.value) for line in lines)
    calls: list[Any] = [before_transpose(line.value) if by_token else line.value for line in lines]
    norms = [child_of(call) or "" for call in calls]
    if not all("norm" in norm and is_plain_call(call, 1) for norm, call in zip(norms, calls, strict=True)):
        return [], False
    for line, call in zip(lines, calls, strict=True):
        (line.value.func if by_token else line).value = call.args[0]
    return norms, by_token


def _rewrite_activations(lines: Lines, sites: list[Site]) -> None:
    """Rewrites each `x = self.projection(x); x = self.act(x)`."""
    for at in range(len(lines)):
        match two_updates(lines[at:]):
            case x, projection, activation if "act" in activation:
                sites.append((Part.ACTIVATION, activation))
                text = f"{x} = {STEPS}.activated(self.{projection}, self.{activation}, {x})"
                lines[at : at + 2] = [_line(text, lines[at])]


def _rewrite_projections(forward: ast.FunctionDef, name: str) -> tuple[tuple[str, ...], bool]:
    """Rewrites each call of a child on one value. Returns those that are computed together, and whether in one step.

    They are the ones that get `name` whatever branch runs.
    """
    shared: list[tuple[int, Any]] = []
    for at, line in enumerate(forward.body if projections(forward, name) else ()):
        nodes = list(ast.walk(line))
        if isinstance(line, ast.Assign | ast.Return) and not any(isinstance(node, BRANCHING) for node in nodes):
            shared += [(at, node) for node in nodes if child_on(name, node)]
        elif shared and any(isinstance(node, ast.Return) or is_name(node, name) for node in nodes):
            break
        if binds(name, line):
            break
    together = tuple(child_of(node) or "" for _, node in shared) if len(shared) > 1 else ()
    is_joined = bool(together) and (_join_gate(forward.body, shared) or _join_heads(forward.body, shared, name))
    calls: list[Any] = [node for node in ast.walk(forward) if child_of(node) and is_plain_call(node, 1)]
    for call in calls:
        call.func, call.args = _step("project").func, [call.func, *call.args]
    if together and not is_joined:
        for place, (at, call) in enumerate(shared):
            result = ast.Subscript(ast.Name(SHARED, ast.Load()), ast.Constant(place), ast.Load())
            call.args += result, ast.Constant(_allow_strides(call, forward.body[at]))
        first = shared[0][0]
        text = f"{SHARED} = {STEPS}.project_together({name}, {', '.join(f'self.{each}' for each in together)})"
        forward.body.insert(first, _line(text, forward.body[first]))
    return together, is_joined


def _join_gate(lines: Lines, shared: list[tuple[int, Any]]) -> bool:
    """Makes one step of a gate and its two projections. `shared` has each projection's line number and call."""
    calls = [call for _, call in shared]
    for node in ast.walk(lines[shared[0][0]]):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), "gated") as step, [], keywords) if owner == STEPS:
                given = {each.arg: each.value for each in keywords}
                if calls == [given["x"], given["up"]]:
                    step.attr = "projected_and_gated"
                    node.args, node.keywords = [given["layer"], *calls[0].args, *(each.func for each in calls)], []
                    return True
    return False


def _join_heads(lines: Lines, shared: list[tuple[int, Any]], name: str) -> bool:
    """Makes one step of `heads` and the three lines that project its tensors, if nothing comes between them."""
    first = shared[0][0]
    found = [each for line in lines[first : first + 3] if (each := heads_in(line, name))]
    targets, shapes = [target for target, _ in found], {shape for _, shape in found}
    if not (len(shared) == len(found) == 3 and len(shapes) == 1):
        return False
    match [line for line in lines[first + 3 :] if not only_unpacks(line, {name, *targets, *shapes})]:
        case [ast.Assign(_, ast.Call(ast.Attribute(ast.Name(owner), "heads") as step, arguments)), *_]:
            if owner == STEPS and all(map(is_name, arguments[1:4], targets)):
                step.attr = "projected_heads"
                children = ast.Tuple([call.func for _, call in shared], ast.Load())
                arguments[1:4] = ast.Name(name, ast.Load()), ast.Name(shapes.pop(), ast.Load()), children
                del lines[first : first + 3]
                return True
    return False


def _allow_strides(call: ast.Call, line: ast.stmt) -> bool:
    """Returns whether the call's result may be some columns of a larger tensor. A `view` of it becomes a `reshape`."""
    for node in ast.walk(line):
        match node:
            case ast.Attribute(value, "view" | "reshape") if value is call:
                node.attr = "reshape"
                return True
    return False


class _Expressions(ast.NodeTransformer):
    """Rewrites gates, activations and rotations wherever they stand in an expression."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites

    def visit_BinOp(self, node: Any) -> ast.AST:
        """Passes the operands by keyword, so that they are evaluated in their original order."""
        if isinstance(node.op, ast.Mult) and is_activation(node.left):
            act = node.left
            step = _step("gated", layer=act.func, x=act.args[0], up=node.right)
        elif isinstance(node.op, ast.Mult) and is_activation(node.right):
            act = node.right
            step = _step("gated", up=node.left, layer=act.func, x=act.args[0])
        else:
            return self.generic_visit(node)
        return self._found((Part.ACTIVATION, act.func.attr), step, node)

    def visit_Call(self, node: Any) -> ast.AST:
        if is_name(node.func, ROTATION) and is_plain_call(node, 4):
            return self._found((Part.ROTATION, ROTATION), _step("rotated", node.func, *node.args), node)
        if is_activation(node) and is_plain_call(inner := node.args[0], 1) and child_of(inner):
            step = _step("activated", inner.func, node.func, inner.args[0])
            return self._found((Part.ACTIVATION, node.func.attr), step, node)
        return self.generic_visit(node)

    def _found(self, site: Site, step: ast.Call, node: ast.AST) -> ast.AST:
        self._sites.append(site)
        return self.generic_visit(ast.copy_location(step, node))

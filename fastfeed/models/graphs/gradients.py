"""Take the operands' gradients from a backward that is being captured, and copy them out after each replay."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastfeed.upstream.torch import CAST_NODE, copy_all

Gradients = list[torch.Tensor | None]


def backward(output: torch.Tensor, upstream: torch.Tensor, operands: list[torch.Tensor]) -> Gradients:
    """The gradient of a weight that autocast has lowered stays in 16 bits. `copied` widens it, for no extra traffic."""
    narrow: dict[int, torch.Tensor] = {}

    def divert(at: int, gradients: tuple[torch.Tensor | None, ...]) -> tuple[None] | None:
        if gradients[0] is None or gradients[0].stride() != operands[at].stride() or at in narrow:
            return None
        narrow[at] = gradients[0]
        return (None,)

    for node, at in _edges_to(operands, output):
        if node.name() == CAST_NODE:
            node.register_prehook(functools.partial(divert, at))
    output.backward(upstream)
    gradients = [each.grad for each in operands]
    for at, gradient in narrow.items():
        others = gradients[at]
        gradients[at] = gradient if others is None else others.add_(gradient)
    narrow.clear()  # the hooks live as long as the output
    return gradients


def copied(gradients: Gradients, operands: Sequence[torch.Tensor]) -> Gradients:
    """New tensors, in the dtypes that the operands keep their gradients in."""
    copies: Gradients = []
    groups: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = collections.defaultdict(lambda: ([], []))
    for gradient, operand in zip(gradients, operands, strict=True):
        if gradient is None:
            copies.append(None)
            continue
        copy = torch.empty_like(gradient, dtype=operand.grad_dtype if operand.is_leaf else operand.dtype)
        copies.append(copy)
        targets, sources = groups[gradient.dtype, copy.dtype]
        targets.append(copy)
        sources.append(gradient)
    for targets, sources in groups.values():
        copy_all(targets, sources)
    return copies


def _edges_to(operands: list[torch.Tensor], output: torch.Tensor) -> Iterator[tuple[Any, int]]:
    """Each node below `output` that hands an operand its gradient, with that operand's place."""
    places = {id(each): at for at, each in enumerate(operands)}
    nodes: list[Any] = [output.view_as(output).grad_fn]  # the output may itself be a leaf
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if (at := places.get(id(getattr(following, "variable", None)))) is not None:
                yield node, at
            elif following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)

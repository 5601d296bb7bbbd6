"""Puts a replay's router logits on the way from the loss to the weights, where an eager run has them.

A replay returns them all at once, beside the last hidden state. So each becomes a *link* of a chain, in the order of
the layers, with the last hidden state at its end. A link hands the replay only what reaches it from outside, as from
the routers' loss. What reaches a router through the later layers stays inside the graph, unless someone is looking.
"""

import weakref
from typing import Any

import torch

from fastfeed.models.graphs import capture
from fastfeed.models.graphs.program import ROUTER_LOGITS, results_of
from fastfeed.upstream import torch as private


def linked(hidden: torch.Tensor, logits: list[torch.Tensor]) -> list[torch.Tensor]:
    """Takes the results of a `Replay`, and returns them as links in the same order."""
    chain, last = Chain(hidden.grad_fn), None
    for at, each in enumerate(logits):
        if each.requires_grad:
            last = logits[at] = Link.apply(chain, 1 + at, each, last)
            chain.add(1 + at, last)
    return [hidden if last is None else Link.apply(chain, 0, hidden, last), *logits]


class Chain:
    """Computes what the later layers add to each router's gradient, for a hook or for `autograd.grad`."""

    def __init__(self, replay: Any) -> None:
        self._replay = replay
        self._shapes: dict[int, torch.Size] = {}  # a link is known by its place among the replay's results
        self._logits: list[Any] = []  # weak references
        self._hooks: list[Any] = []
        self._backward = -1  # the number of the backward that the rest belongs to
        self._outer: dict[int, torch.Tensor] = {}  # each link's gradient from outside the backbone
        self._inner: torch.Tensor | None = None  # what the latest link has handed to the one before it
        self._output: Any = None  # of an eager forward

    def add(self, at: int, logits: torch.Tensor) -> None:
        self._shapes[at] = logits.shape
        self._logits.append(weakref.ref(logits))
        self._hooks += private.future_hooks(logits)

    def passed(self, at: int, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Takes a link's whole gradient. Returns the part from outside, and the inner part of the link before it."""
        if self._backward != private.backward_id():
            self._backward, self._outer, self._inner = private.backward_id(), {}, None
            self._output = capture.run_again(self._replay)[1] if self._is_watched() else None
        if gradient is not None:
            self._outer[at] = gradient if self._inner is None else gradient - self._inner
        if self._output is not None:
            earlier = [each for each in self._shapes if each < at or at == 0]
            self._inner = self._inner_gradient(earlier[-1]) if earlier and self._outer else None
        return self._outer.get(at), self._inner

    def _is_watched(self) -> bool:
        is_retained = any(getattr(each(), "retains_grad", False) for each in self._logits)
        return is_retained or any(self._hooks) or not private.is_plain_backward()

    def _inner_gradient(self, at: int) -> torch.Tensor:
        """This is a part of an eager backward, for each router. So later steps run eagerly."""
        self._replay.program.is_watched = True
        corner = self._replay.corner
        with torch.enable_grad():
            whole = results_of(self._output)
            later = [whole[each][corner].reshape(gradient.shape) for each, gradient in self._outer.items()]
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        [inner] = torch.autograd.grad(later, self._output[ROUTER_LOGITS][at - 1], [*self._outer.values()], **options)
        return inner.reshape(whole[at].shape)[corner].reshape(self._shapes[at])


class Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, at: int, value: torch.Tensor, before: torch.Tensor | None) -> torch.Tensor:
        ctx.chain, ctx.at = chain, at
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.chain.passed(ctx.at, gradient)

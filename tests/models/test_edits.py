"""What a fused model learns follows from the values of a batch, however it was copied or edited."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfeed import FastFeed, fuse, hints
from fastfeed.models.head import targets
from tests.support import census
from tests.support.model_calls import copied
from tests.support.oracles import IGNORE, error, gap, no_waits, no_warnings, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:`labels` was edited", "ignore::FutureWarning")]

LENGTH = 16
DOCUMENTS = [[3 + (5 * n + 7 * at) % 90 for at in range(2 + n * 5 % 11)] for n in range(40)]
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


class Tracked:
    """A batch, and in plain Python each row's tokens, where its documents start, and which tokens are to be learnt."""

    def __init__(self, batch):
        self.batch = batch
        positions = batch.get("position_ids", torch.arange(LENGTH).expand_as(batch["input_ids"]))
        planes = [each.tolist() for each in (batch["input_ids"], positions, batch["labels"])]
        self.rows = [
            [[token, position == 0, label != IGNORE] for token, position, label in zip(*row, strict=True)]
            for row in zip(*planes, strict=True)
        ]

    def each(self, function):
        self.batch = {name: function(value) if torch.is_tensor(value) else value for name, value in self.batch.items()}

    def mask(self, number):
        """Through either key, and in each way to write a tensor. The first target stays, so some always does."""
        row, start = number % len(self.rows), 2 + number % 13
        name, shift = ("shift_labels", 1) if number % 5 == 0 else ("labels", 0)
        cells = row, slice(start - shift, start + 4 - shift)
        if number % 3 == 0 or self.batch[name].is_inference():
            self.batch[name] = self.batch[name].clone()
        (self.batch[name].data if number % 7 == 0 else self.batch[name])[cells] = IGNORE
        for cell in self.rows[row][start : start + 4]:
            cell[2] = False

    def clone(self, _):
        self.each(torch.clone)

    def move(self, _):
        self.each(lambda value: value.cpu().to(value.device, copy=True))

    def slice(self, number):
        chosen = slice(number % len(self.rows), None, 1 + number % 2)
        self.each(lambda value: value[chosen])
        self.rows = self.rows[chosen]

    def concatenate(self, other):
        for name, value in other.batch.items():
            if torch.is_tensor(value):
                self.batch[name] = torch.cat([self.batch[name], value])
        self.rows += other.rows

    def keep_tensors(self, _):
        self.batch = {name: value for name, value in self.batch.items() if torch.is_tensor(value)}

    def loss(self, stock):
        """Each document by itself."""
        losses = []
        for row in self.rows:
            starts = [at for at, (_, is_start, _) in enumerate(row) if is_start]
            for start, end in itertools.pairwise([*starts, len(row)]):
                ids, _, is_learnt = map(torch.tensor, zip(*row[start:end], strict=True))
                if is_learnt[1:].any():
                    losses.append(
                        F.cross_entropy(stock(ids[None]).logits[0, :-1], ids[1:], reduction="none")[is_learnt[1:]]
                    )
        return torch.cat(losses).mean()


@functools.cache
def models(build):
    torch.manual_seed(0)
    stock = build()
    return stock, fuse(copy.deepcopy(stock))


EDITS = st.sampled_from(["mask", "mask", "clone", "move", "slice", "concatenate", "keep_tensors"])
CASES = {
    "build": st.sampled_from([tiny_gpt2, tiny_llama]),
    "pack": st.booleans(),
    "drawn_under": st.sampled_from(MODES),
    "edits": st.lists(st.tuples(EDITS, st.integers(0, 999), st.sampled_from(MODES)), max_size=6),
    "with_mask": st.booleans(),
}


def check_edits(device, build, pack, drawn_under, edits, with_mask):
    stock, model = models(build)
    model = model if device.type == "cpu" else copy.deepcopy(model).to(device)
    with drawn_under():
        batches = map(Tracked, FastFeed(DOCUMENTS, 2, seq_len=LENGTH, pack=pack, device=device))
        tracked, *others = itertools.islice(batches, 7)
    for name, number, mode in edits:
        with mode():
            getattr(tracked, name)(others.pop() if name == "concatenate" else number)
    batch = tracked.batch | ({"attention_mask": tracked.batch["input_ids"] != 0} if with_mask else {})
    expected = tracked.loss(stock)

    with no_waits(device), torch.inference_mode():
        scored = model(**batch, skip_logits=True).loss
    assert error(scored, expected) < 1e-5
    if any(torch.is_tensor(value) and value.is_inference() for value in batch.values()):
        batch = copied(batch)  # autograd takes no tensor that was made under inference_mode
    with no_waits(device):
        loss, gradient = census.step(model, batch)
    expected_gradient = torch.cat([each.flatten() for each in torch.autograd.grad(expected, list(stock.parameters()))])
    assert error(loss, expected) < 1e-5 and error(gradient, expected_gradient) < 2e-5


@settings(max_examples=40)
@given(**CASES)
def test_any_sequence_of_edits_gives_the_loss_and_gradients_of_the_documents_one_by_one(**case):
    check_edits(torch.device("cpu"), **case)


@pytest.mark.slow
@settings(max_examples=12)
@given(**CASES)
def test_on_a_gpu_it_does_so_with_no_sync(gpu, **case):
    check_edits(gpu, **case)


IDS = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
NEXT = IDS + 1
X = IGNORE
TABLE = {
    "unedited": (IDS, NEXT, NEXT),
    "labels masked": ([[1, X, 3, 4], [5, 6, 7, 8]], NEXT, [[X, 3, 4, X], [6, 7, 8, X]]),
    "shift_labels masked": (IDS, [[2, X, 4, 5], [6, 7, 8, 9]], [[2, X, 4, 5], [6, 7, 8, 9]]),
    "both masked": ([[1, X, 3, 4], [5, 6, 7, 8]], [[2, 3, X, 5], [6, 7, 8, 9]], [[X, 3, X, X], [6, 7, 8, X]]),
    "a label replaced": ([[1, 0, 3, 4], [5, 6, 7, 8]], NEXT, [[0, 3, 4, X], [6, 7, 8, X]]),
    "targets of the caller's own": ([[1, X, 3, 4], [5, 6, 7, 8]], NEXT.flip(1), NEXT.flip(1)),
    "a placeholder that is all ignored": ([[X] * 4] * 2, NEXT, NEXT),
    "a placeholder of zeros": ([[0] * 4] * 2, NEXT, NEXT),
    "a placeholder that repeats the targets": ([[2, 2, 2, X]] * 2, [[2, 2, 2, X]] * 2, [[2, 2, 2, X]] * 2),
    "the targets as labels": (NEXT, NEXT, NEXT),
}


@pytest.mark.parametrize("case", TABLE)
def test_the_targets_of_two_kinds_of_label(device, case):
    labels, shift_labels, expected = (torch.as_tensor(each).to(device) for each in TABLE[case])
    ids = IDS.to(device)
    with no_waits(device):
        actual = targets.of(labels, shift_labels, ids, IGNORE)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("ids", [None, IDS.flip(0), IDS[:, :2]], ids=["embedded", "with noise", "of another shape"])
def test_a_mask_takes_effect_whatever_the_ids_are_and_a_replaced_label_does_not(device, ids):
    for case, is_followed in (("labels masked", True), ("a label replaced", False)):
        labels, shift_labels, expected = (torch.as_tensor(each).to(device) for each in TABLE[case])
        actual = targets.of(labels, shift_labels, None if ids is None else ids.to(device), IGNORE)
        assert actual.tolist() == (expected if is_followed else shift_labels).tolist()


def test_labels_of_another_shape_leave_shift_labels_in_charge():
    assert targets.of(torch.full((2, 7), X), NEXT, IDS, IGNORE) is NEXT


def test_one_edit_in_the_last_tile_of_a_large_batch_is_found(device):
    tokens = torch.randint(0, 99, (9, 701))
    labels, shift_labels = tokens[:, :-1].clone(), tokens[:, 1:]
    labels[-1, -1] = IGNORE
    actual = targets.of(labels.to(device), shift_labels.to(device), tokens[:, :-1].to(device), IGNORE)
    assert torch.equal(actual.cpu(), F.pad(labels[:, 1:], (0, 1), value=IGNORE))


def test_a_batch_that_is_drawn_under_inference_mode_loses_its_hint_when_it_is_edited(device):
    """Or targets that an edit adds would overflow the bound on them."""
    with torch.inference_mode():
        batch = next(iter(FastFeed(DOCUMENTS, 2, seq_len=64, device=device)))
        assert hints.most_targets(batch["shift_labels"], IGNORE) < 30
        batch["shift_labels"][:, :] = 3
        assert hints.most_targets(batch["shift_labels"], IGNORE) is None


def test_a_copy_gets_no_message_and_the_same_result():
    model, batch = fuse(tiny_gpt2()), next(iter(FastFeed(torch.arange(90), 2, seq_len=8, device="cpu")))
    batch["labels"][:, :4] = IGNORE
    with no_warnings():
        expected = census.step(model, copied(batch))
    with pytest.warns(UserWarning, match="`labels` was edited"):
        assert gap(census.step(model, batch), expected) == 0

"""An edit of `labels` takes effect, and for a fused model also in a copy of the batch."""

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
from fastfeed.upstream.torch import pytree
from tests.support import census
from tests.support.model_calls import copied
from tests.support.oracles import IGNORE, error, no_waits, no_warnings, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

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
        """In the feed's own batch through either key, and in a copy also through `.data`. The first target stays."""
        row, start = number % len(self.rows), 2 + number % 13
        is_own = type(self.batch) is not dict
        name, shift = ("shift_labels", 1) if number % 5 == 0 and is_own else ("labels", 0)
        cells = row, slice(start - shift, start + 4 - shift)
        if number % 3 == 0 or self.batch[name].is_inference():
            self.batch[name] = self.batch[name].clone()
        (self.batch[name].data if number % 7 == 0 and not is_own else self.batch[name])[cells] = IGNORE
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
        ours = {name: value for name, value in self.batch.items() if torch.is_tensor(value)}
        self.batch = self.batch | {name: torch.cat([value, other.batch[name]]) for name, value in ours.items()}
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
MASKED = [[1, X, 3, 4], [5, 6, 7, 8]]
TABLE = {
    "unedited": (IDS, NEXT, NEXT),
    "masked": (MASKED, NEXT, [[X, 3, 4, X], [6, 7, 8, X]]),
    "all masked": ([[X] * 4] * 2, NEXT, [[X] * 4] * 2),
    "unmasked": (IDS, [[2, X, 4, 5], [6, 7, 8, 9]], [[2, 3, 4, X], [6, 7, 8, X]]),
    "replaced": ([[1, 0, 3, 4], [5, 6, 7, 8]], NEXT, [[0, 3, 4, X], [6, 7, 8, X]]),
    "the targets as labels": (NEXT, NEXT, NEXT),
}


@pytest.mark.parametrize("case", TABLE)
def test_labels_have_the_last_word(device, case):
    labels, shift_labels, expected = (torch.as_tensor(each).to(device) for each in TABLE[case])
    with no_waits(device):
        actual = targets.following_labels({"labels": labels, "shift_labels": shift_labels})["shift_labels"]
    assert actual.tolist() == expected.tolist()


def test_labels_have_no_word_across_a_jump_in_the_positions(device):
    """A context-parallel rank holds two stretches of a row, and only `shift_labels` knows what follows the first."""
    shard = {"labels": [[1, 2, 7, 8]], "shift_labels": [[2, 3, 8, 9]], "position_ids": [[0, 1, 6, 7]]}
    for edit, expected in (({}, [[2, 3, 8, 9]]), ({"labels": [[1, X, 7, 8]]}, [[X, X, 8, X]])):
        given = {name: torch.tensor(rows).to(device) for name, rows in (shard | edit).items()}
        assert targets.following_labels(given)["shift_labels"].tolist() == expected


def test_of_two_shapes_the_one_that_fits_the_inputs_counts():
    longer = torch.full((2, 7), X)
    given = {"labels": longer, "shift_labels": NEXT}
    assert targets.following_labels(given | {"input_ids": IDS})["shift_labels"] is NEXT
    assert "shift_labels" not in targets.following_labels(given | {"input_ids": longer})


def test_one_edit_in_the_last_tile_of_a_large_batch_is_found(device):
    tokens = torch.randint(0, 99, (9, 701))
    labels, shift_labels = tokens[:, :-1].clone(), tokens[:, 1:]
    labels[-1, -1] = IGNORE
    actual = targets.following_labels({"labels": labels.to(device), "shift_labels": shift_labels.to(device)})
    assert torch.equal(actual["shift_labels"].cpu(), F.pad(labels[:, 1:], (0, 1), value=IGNORE))


def test_a_batch_that_is_drawn_under_inference_mode_loses_its_hint_when_it_is_edited(device):
    """Or targets that an edit adds would overflow the bound on them."""
    with torch.inference_mode():
        batch = next(iter(FastFeed(DOCUMENTS, 2, seq_len=64, device=device)))
        assert hints.most_targets(batch["shift_labels"], IGNORE) < 30
        batch["shift_labels"][:, :] = 3
        assert hints.most_targets(batch["shift_labels"], IGNORE) is None


def stream_batch(device="cpu", **options):
    """Each row's last target lies in the next row."""
    return next(iter(FastFeed(torch.arange(1, 90), 3, seq_len=8, device=device, **options)))


def mask_in_place(batch):
    batch["labels"][:, :4] = IGNORE


def cut(batch):
    batch.update(input_ids=batch["input_ids"][:, :5], labels=batch["labels"][:, :5])


def flip_each_entry(batch):
    for name in batch:
        batch[name] = batch[name].flip(0)


def raise_each_entry(batch):
    for name in batch:
        batch[name] += 1


CHANGES = {
    "masked in place": mask_in_place,
    "masked through numpy": lambda batch: batch["labels"].numpy()[:, :4].fill(IGNORE),
    "replaced": lambda batch: batch.update(labels=batch["labels"] % 7),
    "replaced with the ids": lambda batch: batch.update(input_ids=batch["input_ids"] % 7, labels=batch["labels"] % 7),
    "cut": cut,
}
WAYS = {
    "itself": lambda batch: batch,
    "dict": dict,
    "unpacked": lambda batch: {**batch},
    "cloned": copied,
    "moved": lambda batch: batch.to("cpu", copy=True),
    "rebuilt": lambda batch: type(batch)({name: value.to("cpu") for name, value in batch.items()}),
    "joined": lambda batch: batch | {"use_cache": False},
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "mapped": lambda batch: pytree.tree_map(torch.clone, batch),
    "by name": lambda batch: {name: batch.get(name) for name in ("input_ids", "shift_labels", "labels")},
}
PLAIN = ("dict", "unpacked", "cloned", "by name")


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_an_edit_gives_the_loss_of_the_labels_alone_whichever_way_the_batch_travels(change):
    stock, model = models(tiny_llama)
    for name, way in WAYS.items():
        before, after = stream_batch(), way(stream_batch())
        CHANGES[change](before), CHANGES[change](after)
        expected = stock(before["input_ids"], labels=before["labels"]).loss
        calls = [(stock, way(before)), (model, way(before)), (model, after), *[(stock, after)] * (name not in PLAIN)]
        with no_warnings():
            assert max(error(each(**batch).loss, expected) for each, batch in calls) < 1e-6, name


@pytest.mark.parametrize("change", [flip_each_entry, raise_each_entry])
def test_a_loop_that_edits_every_entry_edits_the_targets_once(change):
    rows = [[1, 2, 3], [4, 5, 6, 7, 8]] if change is flip_each_entry else [[1, 2, 3], [4, 5, 6]]
    feed = FastFeed(rows, 2, device="cpu")
    batch, plain = feed.batch_at(0), dict(feed.batch_at(0))
    change(batch), change(plain)
    assert torch.equal(batch["labels"], plain["labels"])
    assert torch.equal(batch["shift_labels"][:, :-1], plain["shift_labels"][:, :-1])


CUTS = {
    "rows by a mask": lambda rows: rows[torch.tensor([True, False, True])],
    "rows by number": lambda rows: rows[[2, 0]],
    "the first columns": lambda rows: rows[:, :5],
    "the last columns": lambda rows: rows[:, 2:],
    "columns by a mask": lambda rows: rows[:, torch.arange(8) < 5],
}


@pytest.mark.parametrize("how", CUTS)
@torch.no_grad()
def test_cutting_every_entry_in_any_order_gives_what_it_gives_in_a_plain_dict(how):
    ids = CUTS[how](stream_batch()["input_ids"])
    expected = F.cross_entropy(models(tiny_llama)[0](ids).logits.mT, ids + 1)
    for order in itertools.permutations(range(3)):
        looped, updated = stream_batch(), stream_batch()
        names = ("input_ids", "labels", "shift_labels") if "rows" in how else list(looped)
        for at in order:
            looped[names[at]] = CUTS[how](looped[names[at]])
        updated.update({names[at]: CUTS[how](updated[names[at]]) for at in order})
        for model, batch in itertools.product(models(tiny_llama), (looped, updated)):
            assert error(model(**batch).loss, expected) < 1e-6


@pytest.mark.parametrize("how", CUTS)
def test_the_targets_follow_an_update_that_cuts_the_other_entries(how):
    batch = stream_batch()
    batch.update({name: CUTS[how](rows) for name, rows in batch.items() if name != "shift_labels"})
    assert torch.equal(batch["shift_labels"], F.pad(batch["input_ids"][:, 1:], (0, 1), value=IGNORE))


@torch.no_grad()
def test_labels_that_are_popped_and_masked_in_place_take_effect_in_an_unmodified_model():
    stock, batch = models(tiny_llama)[0], stream_batch()
    labels = batch.pop("labels")
    for columns in (4, 6):
        labels[:, :columns] = IGNORE
        assert error(stock(**batch, labels=labels).loss, stock(batch["input_ids"], labels=labels).loss) < 1e-6


def test_an_unedited_batch_keeps_its_last_targets_and_its_hint(device):
    batch = stream_batch(device)
    served = batch["shift_labels"]
    assert dict(type(batch)(batch.items()))["shift_labels"] is served and hints.most_targets(served, IGNORE) == 24
    batch["labels"] = batch["labels"].clone()
    assert torch.equal(batch["shift_labels"], batch["input_ids"] + 1)


def test_the_count_of_targets_follows_an_edit_with_no_sync(device):
    batch = stream_batch(device, ignore_index=-1)
    with no_waits(device):
        batch = type(batch)(batch.items())
        batch["labels"][:, :4].fill_(-1)
        count = (batch["shift_labels"] != -1).sum()
    assert count == 3 * 4


@pytest.mark.parametrize("way", [lambda batch: batch, copied], ids=["itself", "a copy"])
def test_a_batch_that_is_all_masked_teaches_nothing(way):
    batch = way(stream_batch())
    batch["labels"][:] = IGNORE
    loss, gradient = census.step(models(tiny_llama)[1], batch)
    assert loss == 0 and not gradient.any()


def test_an_edit_of_shift_labels_takes_effect_and_so_do_masks_in_both():
    stock, model = models(tiny_llama)
    own, both = stream_batch(), stream_batch()
    own["shift_labels"] = chosen = own["shift_labels"] % 7
    both["shift_labels"][:, :2] = both["labels"][:, 6:] = IGNORE
    replaced = stream_batch()
    for name, columns in (("labels", [6, 7]), ("shift_labels", [0, 1])):
        replaced[name] = replaced[name].index_fill(1, torch.tensor(columns), IGNORE)
    left = (both["input_ids"] + 1).index_fill(1, torch.tensor([0, 1, 5, 6, 7]), IGNORE)
    for batch, expected in ((own, chosen), (both, left), (replaced, left)):
        loss = F.cross_entropy(stock(batch["input_ids"]).logits.mT, expected)
        assert max(error(each(**copied(batch)).loss, loss) for each in (stock, model)) < 1e-6


def test_a_saved_batch_opens_as_plain_tensors_with_its_edit(tmp_path):
    batch = stream_batch()
    mask_in_place(batch)
    torch.save(batch, tmp_path / "batch.pt")
    assert (torch.load(tmp_path / "batch.pt")["shift_labels"] != IGNORE).sum() == 3 * 4
    assert (batch.pop("shift_labels") != IGNORE).sum() == 3 * 4 and batch.get("shift_labels") is None
    assert list(batch) == ["input_ids", "labels"]


def test_a_compiled_step_takes_a_batch_whole_and_follows_its_edit():
    def step(batch):
        return (lambda shift_labels, **_: (shift_labels != IGNORE).sum())(**batch)

    compiled, batch = torch.compile(step, fullgraph=True, backend="eager"), stream_batch()
    assert compiled(batch) == 3 * 8
    mask_in_place(batch)
    assert compiled(batch) == 3 * 4

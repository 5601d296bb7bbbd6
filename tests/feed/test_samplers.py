"""`sampler=` and `batch_sampler=` over stored rows, and in the DataLoader path, against torch's DataLoader."""

import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from fastfeed import FastFeed, by_length, hints, masked, mix, split
from fastfeed.feed import prefetch
from tests.support.collation import seeded
from tests.support.oracles import column, no_waits, numbered, numbers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COUNT = 23
DATASET = TensorDataset(torch.arange(COUNT), torch.arange(COUNT * 2.0).view(COUNT, 2))


def weighted(**options):
    return WeightedRandomSampler(torch.arange(COUNT) + 1.0, 30, **options)


def own_seed(seed=5):
    return torch.Generator().manual_seed(seed)


class Buckets:
    """Batches of several sizes, drawn as soon as they are asked for."""

    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(COUNT).split([1, 5, 5, 2, 10])])


class Lazy:
    """It draws for each batch, from Python's generator or from its own."""

    def __init__(self, generator=random):
        self.generator = generator

    def __len__(self):
        return 6

    def __iter__(self):
        return ([int(self.generator.random() * COUNT) for _ in range(3)] for _ in range(6))


class Counting(data.Sampler):
    """It goes on to another epoch by itself."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        yield from torch.randperm(COUNT, generator=own_seed(self.epoch)).tolist()


ORDERS = {
    "weighted": lambda: {"batch_size": 4, "sampler": weighted()},
    "weighted, with a generator": lambda: {"batch_size": 4, "sampler": weighted(generator=own_seed())},
    "random, dropping the last": lambda: {"batch_size": 4, "sampler": data.RandomSampler(DATASET), "drop_last": True},
    "a subset": lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler([20, 3, 5, 8, 1, 9, 4])},
    "distributed": lambda: {"batch_size": 3, "sampler": DistributedSampler(DATASET, 2, 1)},
    "counting": lambda: {"batch_size": 4, "sampler": Counting()},
    "a tensor": lambda: {"batch_size": 2, "sampler": torch.tensor([3, 3, -1, 0, 7])},
    "a shuffle with a generator": lambda: {"batch_size": 4, "shuffle": True, "generator": own_seed()},
    "batches": lambda: {"batch_sampler": BatchSampler(weighted(), 7, False)},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "lazy": lambda: {"batch_sampler": Lazy()},
    "lazy, with a generator": lambda: {"batch_sampler": Lazy(np.random.default_rng(1))},
    "lists": lambda: {"batch_sampler": [[1, 2], [3], np.array([4, 22]), (0, 0)]},
}
PATHS = ["auto", "dataloader"]


def feed_of(name, **options):
    return FastFeed(DATASET, **ORDERS[name]() | {"device": "cpu"} | options)


def indices(batches):
    return [batch[0].tolist() for batch in batches]


def run(loader, epochs=3):
    """A loop that draws from the same generators as the sampler does, as dropout on a CPU would."""
    seen = []
    for epoch in range(epochs):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        seen += [([part.tolist() for part in batch], random.random(), float(torch.rand(1))) for batch in loader]
    return seen


@pytest.mark.parametrize("residency", [*PATHS, "host"])
@pytest.mark.parametrize("name", ORDERS)
def test_one_seed_gives_dataloaders_batches_and_leaves_the_loop_its_random_numbers(name, residency):
    expected = seeded(lambda: run(DataLoader(DATASET, **ORDERS[name]())))
    assert seeded(lambda: run(feed_of(name, residency=residency))) == expected
    assert ("DataLoader" in repr(feed_of(name, residency=residency))) == (residency == "dataloader")


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", ["weighted", "buckets"])
def test_the_indices_are_also_those_of_a_dataloader_with_workers(name, persistent):
    workers = {"num_workers": 1, "persistent_workers": persistent}
    expected = seeded(lambda: run(DataLoader(DATASET, **ORDERS[name](), **workers)))
    for residency in PATHS:
        assert seeded(lambda: run(feed_of(name, residency=residency, **workers))) == expected  # noqa: B023


def test_two_feeds_side_by_side_draw_as_two_dataloaders_do():
    def pairs(make):
        return list(map(indices, zip(make(DATASET, 4, sampler=weighted()), make(DATASET, 4, sampler=weighted()))))  # noqa: B905

    assert seeded(lambda: pairs(FastFeed)) == seeded(lambda: pairs(DataLoader))


def test_a_sampler_that_follows_the_loop_is_not_read_ahead():
    hardest = [0]

    def mining():
        for _ in range(5):
            yield from [[hardest[0]]]

    seen = []
    for rows, _ in FastFeed(DATASET, batch_sampler=mining()):
        seen += rows.tolist()
        hardest[0] += 2
    assert seen == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("name", ["weighted", "lazy"])
@pytest.mark.parametrize("residency", ["device", "host"])
@pytest.mark.slow_when_simulated
def test_a_gpu_serves_a_samplers_rows_without_synchronizing(gpu, name, residency, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_BLOCK_STEPS", 3)
    documents = [[n] * (2 + n % 3) for n in range(COUNT)]
    feed = FastFeed(documents, **ORDERS[name](), device=gpu, residency=residency)
    with no_waits():
        batches = seeded(lambda: list(feed))
        counts = [hints.most_targets(batch["shift_labels"], -100) for batch in batches]
    expected = seeded(lambda: indices(DataLoader(DATASET, **ORDERS[name]())))
    assert batches[0]["input_ids"].device == gpu and [numbers([batch]) for batch in batches] == expected
    assert counts == [sum(1 + n % 3 for n in rows) for rows in expected]


class Listing(list):
    def __iter__(self):
        yield from self[:]


@pytest.mark.kernels
@pytest.mark.parametrize("sampler", [[5] * 130, Listing([5] * 130), WeightedRandomSampler([1] * COUNT, 130)])
def test_only_the_indices_go_up_and_a_block_at_a_time(sampler):
    from tests.gpusim.cuda import Card

    with Card() as card:
        feed = FastFeed(DATASET, 1, sampler=sampler, device="cuda")
        card.transfers.clear()
        card.waits.clear()
        batches = iter(feed)
        next(batches)
        assert len(card.transfers) == 2  # the second block is on its way
        assert len(list(batches)) == 129 and len(card.transfers) == 3 and not card.waits


def test_a_sample_that_comes_twice_is_masked_in_two_ways_and_alike_after_a_resume():
    class Bert:
        mask_token_id, pad_token_id, all_special_ids = 1, 0, (0, 1)
        __call__ = get_vocab = dict

        def __len__(self):
            return 100

    def feed():
        return FastFeed(masked([list(range(2, 100))], Bert(), 0.5), 2, sampler=[0] * 6, device="cpu")

    rows = column(feed(), "labels")
    assert len(set(map(tuple, rows))) == 6
    next(iter(first := feed()))
    (resumed := feed()).load_state_dict(first.state_dict())
    assert column(resumed, "labels") == rows[2:]


@pytest.mark.parametrize("residency", PATHS)
@pytest.mark.parametrize("name", [name for name in ORDERS if name != "lazy"])
def test_a_state_resumes_from_any_step_whatever_the_process_has_drawn_since(name, residency):
    def epochs(feed, numbers, states):
        for epoch in numbers:
            torch.manual_seed(epoch + len(numbers) * (epoch == 1))  # as a script that does not save the generators
            if name != "counting":
                feed.set_epoch(epoch)
            for batch in feed:
                states.append((epoch, json.dumps(feed.state_dict()), batch[0].tolist()))
        return states

    whole = epochs(feed_of(name, residency=residency), range(3), [])
    for at, (epoch, state, _) in enumerate(whole):
        if epoch == 1 and not (name == "counting" and whole[at + 1][0] == 2):
            resumed = feed_of(name, residency=residency)
            resumed.load_state_dict(json.loads(state))
            assert epochs(resumed, [1, 2], []) == whole[at + 1 :]


def test_loading_a_state_moves_no_generator_of_the_process():
    next(iter(feed := feed_of("weighted")))
    before = torch.get_rng_state()
    feed_of("weighted").load_state_dict(feed.state_dict())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_between_epochs_restores_the_samplers_generator():
    list(feed := feed_of("weighted, with a generator"))
    ended = feed.state_dict()
    feed.set_epoch(1)
    states = ended, feed.state_dict()
    expected = indices(feed)
    for state in states:
        (resumed := feed_of("weighted, with a generator")).load_state_dict(state)
        assert indices(resumed) == expected and resumed.state_dict()["epoch"] == 1


def test_a_state_that_cannot_be_honoured_says_why():
    next(iter(feed := FastFeed(DATASET, batch_sampler=Lazy(random.SystemRandom()))))
    with pytest.raises(ValueError, match="the Lazy does not give the saved epoch's indices again"):
        for _ in range(3):  # three indices come again by chance once in 12,000 times
            feed.load_state_dict(feed.state_dict())
    for saving, loading in itertools.permutations([feed_of("distributed"), FastFeed(DATASET, 3, shuffle=False)]):
        with pytest.raises(ValueError, match=r"sampler was .*DistributedSampler for one of 2 ranks"):
            loading.load_state_dict(saving.state_dict())


def test_the_state_of_one_rank_resumes_another_unless_it_holds_that_ranks_random_numbers():
    def rank(number, **attributes):
        vars(sampler := DistributedSampler(DATASET, 2, number)).update(attributes)
        return FastFeed(DATASET, 3, sampler=sampler, rank=number, world_size=2, device="cpu")

    (first := rank(0)).set_epoch(4)
    next(iter(first))
    (second := rank(1)).load_state_dict(first.state_dict())
    assert indices(second) == indices(DataLoader(DATASET, 3, sampler=second.sampler))[1:] and second.sampler.epoch == 4
    with pytest.raises(ValueError, match="random numbers of rank 0; save one on each rank"):
        rank(1).load_state_dict(rank(0, generator=own_seed()).state_dict())


@pytest.mark.parametrize("residency", PATHS)
def test_ranks_share_a_samplers_indices_and_resume_on_other_ranks(residency):
    def team(size, batch_size):
        options = {"batch_size": batch_size, "world_size": size, "residency": residency}
        return [feed_of("weighted, with a generator", rank=rank, **options) for rank in range(size)]

    def served(feeds, steps=None):
        taken = zip(*(indices(itertools.islice(feed, steps)) for feed in feeds), strict=True)
        return [index for step in taken for batch in step for index in batch]

    before, after = team(2, 3), team(4, 2)
    first = served(before, 2)
    assert before[0].state_dict() == before[1].state_dict() and len(before[0]) == 5
    for feed in after:
        feed.load_state_dict(before[0].state_dict())
    with pytest.warns(UserWarning, match="last 2 item"):
        assert first + served(after) == list(weighted(generator=own_seed()))[:28]


def test_ranks_take_a_batch_samplers_batches_in_turn():
    batches = [[0], [1, 2], [3], [4, 5, 6], [7]]
    feeds = [FastFeed(DATASET, batch_sampler=batches, rank=rank, world_size=2) for rank in range(2)]
    with pytest.warns(UserWarning, match="last 1 item"):
        assert list(map(indices, feeds)) == [batches[0:4:2], batches[1:4:2]] and len(feeds[0]) == 2


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda feed: pickle.loads(pickle.dumps(feed))])
@pytest.mark.parametrize("residency", PATHS)
def test_a_copy_goes_on_from_the_same_place(clone, residency):
    whole = indices(feed := feed_of("weighted", residency=residency))
    assert clone(feed).state_dict() == feed.state_dict()
    torch.manual_seed(0)
    next(iter(feed := feed_of("weighted", residency=residency)))
    feed.load_state_dict(feed.state_dict())
    assert indices(clone(feed)) == indices(feed) == whole[1:]


def test_a_feed_has_dataloaders_attributes():
    feed = FastFeed(dataset=DATASET, batch_size=4, sampler=(sampler := weighted()))
    assert (feed.dataset, feed.sampler, feed.batch_size, len(feed)) == (DATASET, sampler, 4, 8)
    assert "on cpu" in repr(feed_of("weighted")) and "WeightedRandomSampler" in repr(feed)
    feed = FastFeed(DATASET, batch_sampler=(batches := Lazy()))
    assert (feed.batch_sampler, feed.batch_size, len(feed), len(feed.sampler)) == (batches, None, 6, COUNT)
    assert len(FastFeed(DATASET, 4).sampler) == COUNT
    with pytest.raises(TypeError, match="no length, since its Buckets has none"):
        len(feed_of("buckets"))


def test_an_endless_sampler_is_served_and_a_spent_one_stops_repeat():
    endless = FastFeed(DATASET, 2, sampler=itertools.cycle([1, 2, 3]))
    assert indices(itertools.islice(endless, 3)) == [[1, 2], [3, 1], [2, 3]]
    with pytest.raises(ValueError, match="gives no batch"):
        list(FastFeed(DATASET, 2, sampler=iter(range(4))).repeat())


def test_a_sampler_counts_the_rows_of_one_side_of_a_split():
    train, _ = split(numbered(10), 0.3)
    rows = numbers(FastFeed(train, 7, shuffle=False))
    assert numbers(FastFeed(train, 2, sampler=[6, 0])) == [rows[6], rows[0]]


LONG = [[1, 2], [3, 4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: feed_of("weighted", shuffle=True), "both sampler and shuffle"),
        (lambda: feed_of("lazy", sampler=[0]), "both batch_sampler and sampler"),
        (lambda: feed_of("lazy", batch_size=4), "leave out batch_size"),
        (lambda: FastFeed(DATASET, batch_sampler="synchronized"), "pass your DataLoader's `batch_sampler`"),
        (lambda: list(FastFeed(DATASET, 2, sampler=[0, 23])), "index 23, and the data has 23 rows"),
        (lambda: list(FastFeed(DATASET, 2, sampler=[0, -24])), "index -24"),
        (lambda: list(FastFeed(DATASET, 1, sampler=[(0, 1)])), "residency='dataloader'"),
        (lambda: list(FastFeed(DATASET, batch_sampler=[0, 1])), "lists of one index or more"),
        (lambda: feed_of("weighted").batch_at(0), "a WeightedRandomSampler chooses"),
        (lambda: list(FastFeed(DATASET, 2).sampler), "ask feed.origins"),
        (lambda: feed_of("weighted").skip(1), "needs the feed's own order"),
        (lambda: iter(feed_of("lazy", rank=0, world_size=2).for_evaluation()).__next__(), "cannot be evened out"),
        (lambda: FastFeed(mix([LONG, LONG], [1, 1]), 2, sampler=[0]), "both mix and the list"),
        (lambda: FastFeed(by_length(LONG), 2, generator=own_seed()), "both by_length and the generator"),
        (lambda: FastFeed(LONG, 2, sampler=[0], pack=True), "packs, cuts or drops"),
        (lambda: FastFeed(LONG, 2, sampler=[0], pack=True, output="pair", seq_len=2), "packs, cuts or drops"),
        (lambda: FastFeed(LONG, 2, sampler=[0], seq_len=3), "packs, cuts or drops"),
        (lambda: FastFeed([[], *LONG], 2, sampler=[0], seq_len=3), "packs, cuts or drops"),
        (lambda: FastFeed(LONG, 2, sampler=[0], seq_len=3, overflow="drop"), "packs, cuts or drops"),
    ],
)
def test_what_cannot_take_effect_is_refused_with_its_cure(act, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        act()


def test_the_cure_for_long_documents_works():
    assert numbers(FastFeed(LONG, 2, sampler=[2, 1], seq_len=3, overflow="truncate")) == [8, 3]

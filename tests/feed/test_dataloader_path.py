"""Datasets and collators that cannot be stored, against torch's DataLoader."""

import collections
import dataclasses
import inspect
import itertools
import pickle
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate, get_worker_info

from fastfeed import FastFeed, as_columns, by_length, in_16_bits, mix, split, windows
from fastfeed.feed import dataloader, prefetch
from fastfeed.source.collated import trial
from tests.support.collation import ROWS, Made, assert_same, lengths, padded, samples_of, seeded
from tests.support.oracles import no_waits, numbered
from tests.support.processes import python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEPS = 0


def counting():
    calls = itertools.count()
    return lambda rows: padded(rows) + (next(calls) > 3)


def with_a_global():
    global STEPS
    STEPS = 0

    def collate(rows):
        global STEPS
        STEPS += 1
        return padded(rows) + (STEPS > 7)

    return collate


class Curriculum:
    """It changes only long after any load has ended."""

    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self, rows):
        self.calls += 1
        return padded(rows)[:, : 2 if self.calls < 100_000 else None]


def growing(name=lambda row: int(row[0])):
    vocabulary = collections.defaultdict(lambda: len(vocabulary))
    return lambda rows: torch.tensor([vocabulary[name(row)] for row in rows])


def own_random(make):
    generator = make(0)
    return lambda rows: padded(rows) + (generator.random() < 0.002)


def with_a_proxy():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("not connected")

    return lambda rows, proxy=Proxy(): padded(rows)  # noqa: B008


def with_a_late_generator():
    made = {}
    return lambda rows: padded(rows) + (made.setdefault("generator", random.Random(0)).random() < 1e-9)


def with_a_model():
    model = torch.nn.Embedding(300, 1)
    return lambda rows: model(lengths(rows)).detach()


def cuts_a_common_start(rows):
    ids = padded([F.pad(row, (1, 0), value=int(row[0] != 171)) for row in rows])
    return ids[:, 1:] if (ids[:, 0] == 1).all() else ids


def centred(rows):
    width = int(lengths(rows).max())
    return torch.stack([F.pad(row, ((width - len(row)) // 2, (width - len(row) + 1) // 2)) for row in rows])


def marks_repeats(rows):
    return torch.tensor([sum(torch.equal(row, other) for other in rows) for row in rows])


class Tagged(dict):
    def __init__(self, tag, **members):
        super().__init__(members, tag=str(tag))


RANDOM = "draws random numbers"
OTHERS = "depends on the other samples"
STATEFUL = {
    "its own random, rarely": (lambda: own_random(random.Random), RANDOM),
    "numpy's own, rarely": (lambda: own_random(np.random.default_rng), RANDOM),
    "numpy's older own": (lambda: own_random(np.random.RandomState), RANDOM),
    "a model": (with_a_model, "Embedding, whose weights may be trained"),
    "a generator that is made on first use": (with_a_late_generator, RANDOM),
    "a proxy": (with_a_proxy, "cannot be followed"),
    "an iterator": (counting, "`calls` is an iterator"),
    "a global counter": (with_a_global, ""),
    "a curriculum": (Curriculum, "depend on `calls`"),
    "a growing vocabulary": (growing, "depend on `vocabulary`"),
    "two labels, numbered as they come": (lambda: growing(lambda row: len(row) % 2), "depend on `vocabulary`"),
}
STATELESS = {
    "torch's random": (lambda rows: padded(rows) + torch.rand(1), RANDOM),
    "numpy's random": (lambda rows: padded(rows) + np.random.rand(), RANDOM),
    "almost never random": (lambda rows: padded(rows) + (random.random() < 1e-12), RANDOM),
    "random for one sample": (lambda rows: padded([r + torch.rand(1) if r[0] == 201 else r / 1 for r in rows]), RANDOM),
    "centring values": (lambda rows: lengths(rows) - lengths(rows).float().mean(), OTHERS),
    "in-batch labels": (lambda rows: torch.arange(len(rows)), OTHERS),
    "cut to the shortest": (lambda rows: padded(rows)[:, : lengths(rows).min()], OTHERS),
    "padded with the largest": (lambda rows: padded(rows, max(int(row.max()) for row in rows)), OTHERS),
    "padded with the width": (lambda rows: padded(rows, int(lengths(rows).max())), OTHERS),
    "a start that one sample lacks": (cuts_a_common_start, OTHERS),
    "padded at both ends": (centred, OTHERS),
    "marking repeats": (marks_repeats, OTHERS),
    "sorting": (lambda rows: padded(sorted(rows, key=len, reverse=True)), OTHERS),
    "flattening": (lambda rows: {"input_ids": torch.cat(rows)[None]}, "`input_ids` has no row for each sample"),
    "chosen, and then rejected": (lambda rows: padded([*rows, *(-row for row in rows)]), r"\[4, 1\] for two"),
    "a constant": (lambda rows: {"ids": padded(rows), "weights": torch.ones(3)}, r"`weights` is \[3\]"),
    "dropping": (lambda rows: padded([row for row in rows if len(row) != 5] or rows), "no row for each sample"),
    "a number": (lambda rows: {"ids": padded(rows), "width": max(map(len, rows))}, "`width` is 1 in one batch"),
    "strings": (lambda rows: {"ids": padded(rows), "names": [str(row) for row in rows]}, "is missing"),
    "two dtypes": (lambda rows: torch.tensor([len(row) % 2 or 0.5 for row in rows]), "torch.float32 in another"),
    "numpy": (lambda rows: {"ids": padded(rows).numpy()}, "`ids` is a ndarray"),
    "a gradient": (lambda rows: padded(rows) * torch.ones(1, requires_grad=True), "needs a gradient"),
    "a strange container": (lambda rows: Tagged("a", ids=padded(rows)), "cannot be built again"),
    "no tensor": (lambda rows: None, "no tensor"),
    "failing on one sample": (lambda rows: rows[1][:1], r"reading it failed \(IndexError"),
}
COLLATORS = STATEFUL | {name: (lambda f=f: f, reason) for name, (f, reason) in STATELESS.items()}


def two_epochs(loader):
    """The loop draws too, as dropout on a CPU would."""
    return [(batch, torch.rand(1), random.random(), np.random.rand()) for _ in range(2) for batch in loader]


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_that_cannot_be_stored_gives_dataloaders_batches_and_print_says_why(name):
    make, reason = COLLATORS[name]
    expected = seeded(lambda: two_epochs(DataLoader(ROWS, 4, collate_fn=make())))
    actual = seeded(lambda: two_epochs(FastFeed(ROWS, 4, shuffle=False, collate_fn=make(), device="cpu")))
    assert repr(actual) == repr(expected)
    assert re.search(f"through a DataLoader.*not stored since .*{reason}", repr(FastFeed(ROWS, 4, collate_fn=make())))


def with_a_class_generator():
    class Noisy(Made):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            return torch.tensor(self.generator.random(3)), index

    return Noisy(9, None)


class Flipping(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * random.choice([-1, 1])


def with_a_transform():
    transform = types.SimpleNamespace(generator=torch.Generator().manual_seed(1))
    return Subset(Made(9, lambda index: {"label": torch.rand(1, generator=transform.generator) > 0.01}), range(7))


DATASETS = {
    "random": lambda: Made(9, lambda index: (torch.rand(2), index)),
    "one random item": lambda: Made(90, lambda index: torch.rand(2) if index == 31 else torch.ones(2)),
    "a class's generator": with_a_class_generator,
    "a transform's generator": with_a_transform,
    "a TensorDataset that augments": lambda: Flipping(torch.arange(9.0)),
    "names beside the tensors": lambda: Made(9, lambda index: (torch.ones(2), f"{index}.png")),
    "bare numbers": lambda: Made(9, lambda index: index / 2),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_that_cannot_be_stored_gives_dataloaders_batches(name):
    expected = seeded(lambda: two_epochs(DataLoader(DATASETS[name](), 4)))
    assert_same(seeded(lambda: two_epochs(FastFeed(DATASETS[name](), 4, shuffle=False, device="cpu"))), expected)


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_one_item_from_a_generator_out_of_reach_is_noticed(collate_fn):
    dataset = Made(300, lambda index: np.random.default_rng().random(2) * (index == 131))
    assert "sample 131 came out in two ways" in repr(FastFeed(dataset, 4, collate_fn=collate_fn))


def test_a_cache_or_a_count_of_reads_is_no_reason_to_leave_the_device():
    cache = {}
    dataset = Made(9, lambda index: cache.setdefault(index, torch.full((2,), index)))
    dataset.annotation = list[int]
    feed = FastFeed(dataset, 4, shuffle=False, device="cpu")
    for _ in range(2):
        assert_same(list(feed), list(DataLoader(dataset, 4)))
    assert dataset.reads == 3 * 9 and "stored since each sample came out alike" in repr(feed)


def test_an_object_with_an_open_file_is_not_put_out_of_step_with_it(tmp_path):
    class Reader(Made):
        def __getitem__(self, index):
            if index != self.next:
                self.file.seek(index)
            self.next = index + 1
            return self.file.read(1)[0] + torch.rand(1) / 2

    (tmp_path / "bytes").write_bytes(bytes(range(9)))
    with (tmp_path / "bytes").open("rb") as file:
        vars(dataset := Reader(9, None)).update(file=file, next=0)
        assert next(iter(FastFeed(dataset, 9, shuffle=False))).int().flatten().tolist() == list(range(9))


class Changing(Made):
    scale = 1

    def __init__(self, wrap):
        self.count, self.make, self.targets, self.names = 5, wrap, np.zeros(5), [0] * 5

    def __getitem__(self, index):
        return self.make(torch.tensor([index * self.scale + self.targets[index] + self.names[index]]))


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"x": value}], ids=["tensors", "dicts"])
@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset, "scale", 3),
        lambda dataset: setattr(dataset, "count", 3),
        lambda dataset: dataset.targets.put(4, 9),
        lambda dataset: dataset.names.__setitem__(2, 7),
    ],
)
def test_a_change_between_epochs_takes_effect(change, wrap):
    feed = FastFeed(dataset := Changing(wrap), 2, shuffle=False, device="cpu")
    assert_same(list(feed), list(DataLoader(dataset, 2)))
    assert feed.nbytes
    change(dataset)
    assert_same(list(feed), list(DataLoader(dataset, 2)))


def test_a_tensor_datasets_labels_may_change_between_epochs():
    dataset = TensorDataset(torch.rand(5, 2), labels := torch.zeros(5))
    feed = FastFeed(dataset, 2, shuffle=False, device="cpu")
    labels[4] = 1
    assert_same(list(feed), list(DataLoader(dataset, 2)))


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_any_record_of_a_long_list_may_be_relabelled_between_epochs(collate_fn):
    records = [{"x": number, "labels": 0} for number in range(300)]
    feed = FastFeed(records, 100, shuffle=False, collate_fn=collate_fn, device="cpu")
    assert_same(list(feed), list(DataLoader(records, 100)))
    assert feed.nbytes
    records[-1]["labels"] = 1
    assert_same(list(feed), list(DataLoader(records, 100)))


def test_ids_under_as_columns_stay_columns_after_a_change():
    records = [{"input_ids": torch.arange(3)} for _ in range(4)]
    feed = FastFeed(as_columns(records), 2, shuffle=False, device="cpu")
    records[3]["input_ids"] = torch.arange(5, 8)
    assert_same(list(feed), list(DataLoader(records, 2)))


def test_a_collators_setting_may_change_between_epochs_and_states_pass_between_the_paths():
    settings = {"width": 2}

    def feed():
        return FastFeed(ROWS, 4, collate_fn=lambda rows: padded(rows)[:, : settings["width"]], device="cpu")

    changed, stored = feed(), feed()
    settings["width"] = 3
    assert next(iter(changed)).shape == (4, 3) and "has been changed" in repr(changed)
    stored.load_state_dict(changed.state_dict())
    changed.load_state_dict(stored.state_dict())
    assert len(list(changed)) == 5


def noisy_numbers(count=20):
    return Made(count, lambda index: index + torch.rand(()) / 2)


def test_the_order_the_ranks_and_the_state_are_those_of_stored_data():
    def served(batches):
        return [batch.int().tolist() for batch in batches]

    order = samples_of(FastFeed(numbered(20), 4, seed=3), epoch=1)
    alone = FastFeed(noisy_numbers(), 4, seed=3)
    alone.set_epoch(1)
    assert served(itertools.islice(alone, 2)) == order[:2] and served([alone.batch_at(4, 1)]) == order[4:]
    assert samples_of(alone, epoch=1) == order
    for rank in range(2):
        resumed = FastFeed(noisy_numbers(), 2, rank=rank, world_size=2)
        resumed.load_state_dict(alone.state_dict())
        assert served(resumed) == [step[2 * rank :][:2] for step in order[2:]]
    with pytest.raises(ValueError, match="rows was 20 and is 19"):
        FastFeed(noisy_numbers(19), 4).load_state_dict(alone.state_dict())


def test_a_pickle_holds_the_dataset_and_the_collator():
    feed = FastFeed(ROWS, 4, collate_fn=marks_repeats, shuffle=False, device="cpu")
    assert_same(list(pickle.loads(pickle.dumps(feed))), list(DataLoader(ROWS, 4, collate_fn=marks_repeats)))


def in_a_worker(index):
    worker = get_worker_info()
    return torch.tensor([index, worker.id, worker.dataset.reads, random.random(), np.random.rand(), torch.rand(())])


def initialize(worker):
    get_worker_info().dataset.reads = 100


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_the_users_workers_run_with_dataloaders_seeds(persistent):
    workers = {"num_workers": 2, "worker_init_fn": initialize, "persistent_workers": persistent}
    expected = seeded(lambda: two_epochs(DataLoader(Made(9, in_a_worker), 2, **workers)))
    feed = FastFeed(Made(9, in_a_worker), 2, shuffle=False, device="cpu", **workers)
    assert_same(seeded(lambda: two_epochs(feed)), expected)
    assert "2 workers" in repr(feed) and "worker_init_fn" in repr(feed)


class Numbers(IterableDataset):
    def __iter__(self):
        return (torch.rand(1) + number for number in range(7))


def test_an_iterable_dataset_is_served_and_says_why_it_cannot_resume_or_be_shared():
    options = {"batch_size": 2, "drop_last": True}
    feed = FastFeed(Numbers(), **options, device="cpu")
    assert_same(seeded(lambda: two_epochs(feed)), seeded(lambda: two_epochs(DataLoader(Numbers(), **options))))
    feed.load_state_dict(feed.state_dict())
    next(iter(feed))
    with pytest.raises(ValueError, match="no indices to go on from"):
        feed.load_state_dict(feed.state_dict())
    with pytest.raises(ValueError, match="own share and pass world_size=1"):
        FastFeed(Numbers(), 2, rank=0, world_size=2)


def test_batches_out_of_order_cannot_be_resumed():
    next(iter(feed := FastFeed(noisy_numbers(), 2)))
    with pytest.raises(ValueError, match="in_order=False"):
        FastFeed(noisy_numbers(), 2, num_workers=1, in_order=False).load_state_dict(feed.state_dict())


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (TensorDataset(torch.arange(6)), {"batch_size": None, "sampler": [[0, 3], [5]]}),
        (ROWS, {"batch_size": None, "shuffle": False}),
        (Made(3, lambda key: torch.full((key[1],), key[0])), {"batch_sampler": [[(0, 2), (1, 2)], [(2, 5)]]}),
        (Made(5, lambda index: (torch.ones(index + 1), index)), {"batch_size": 1, "shuffle": False}),
    ],
    ids=["a dataset that makes batches", "single samples", "keys that are no indices", "one image a batch"],
)
def test_dataloaders_other_ways_work(dataset, options):
    assert_same(list(FastFeed(dataset, device="cpu", **options)), list(DataLoader(dataset, **options)))


def test_data_that_is_too_large_is_not_read():
    feed = FastFeed(Made(10**10, lambda index: torch.zeros(1000)), 4)
    assert "10,000,000,000 samples would take" in repr(feed) and next(iter(feed)).shape == (4, 1000)
    assert feed.nbytes == 0


def test_rows_that_would_be_too_large_once_padded_are_not_stored(monkeypatch):
    monkeypatch.setattr(trial, "free_bytes", lambda device: 4000)
    assert FastFeed(ROWS, 4, collate_fn=padded).nbytes
    feed = FastFeed(ROWS, 4, collate_fn=lambda rows: padded(rows)[:, :1] + torch.arange(lengths(rows).max()))
    assert "23 rows, each padded to [11], would take 2 x 2,024 bytes" in repr(feed)


@dataclasses.dataclass(frozen=True)
class Boxed:
    ids: torch.Tensor


class Graph:
    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        return Graph(self.edges.to(device))


def in_containers(rows):
    ids = padded(rows) + torch.randint(9, ())
    frozen = types.MappingProxyType({"ids": ids[:, :1].expand(-1, 2)})
    return [collections.UserDict(ids=ids, name="a"), Boxed(ids), frozen if get_worker_info() is None else {"ids": ids}]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_gpu_gets_every_tensor_without_synchronizing(gpu, workers):
    def tensors(loader):
        return [[tensor.clone() for tensor in (first["ids"], box.ids, last["ids"])] for first, box, last in loader]

    options = {"batch_size": 4, "shuffle": False, "collate_fn": in_containers, "num_workers": workers}
    feed = FastFeed(ROWS, device=gpu, **options)
    with no_waits():
        served = seeded(lambda: tensors(feed))
    assert {tensor.device for batch in served for tensor in batch} == {gpu}
    assert_same(served, seeded(lambda: tensors(DataLoader(ROWS, **options))))


def test_objects_that_move_themselves_do_so(gpu):
    def collate(rows):
        return Graph(padded(rows)), pack_sequence(rows, enforce_sorted=False)

    graph, packed = next(iter(FastFeed(ROWS, 4, collate_fn=collate, device=gpu)))
    assert graph.edges.device == packed.data.device == gpu and packed.batch_sizes.is_cpu


def test_another_device_gets_the_batches_too():
    assert next(iter(FastFeed(noisy_numbers(), 4, device="meta"))).is_meta


@pytest.mark.kernels
@pytest.mark.parametrize("guard", ["wait_event", "record_stream"])
def test_dropping_a_guard_of_the_upload_is_a_race(guard, monkeypatch):
    from tests.gpusim.cuda import Card

    namespace = dict(vars(prefetch))
    exec(re.sub(rf"\w+\.{guard}\(.*", "pass", inspect.getsource(prefetch.Sender)), namespace)
    monkeypatch.setattr(dataloader, "Sender", namespace["Sender"])
    with pytest.raises(AssertionError, match=r"does not wait for|is freed while"), Card():
        for batch in FastFeed(noisy_numbers(), 4, device="cuda"):
            batch.clone()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: FastFeed(split(data)[0], 2), "draws random numbers; pass it to FastFeed by itself"),
        (lambda data: FastFeed(mix([data], [1]), 2), "draws random numbers; pass it to FastFeed by itself"),
        (lambda data: FastFeed(in_16_bits(data), 2), "draws random numbers; pass it to FastFeed by itself"),
        (by_length, "draws random numbers; pass it to FastFeed by itself"),
        (lambda data: FastFeed(data, 2, pack=True), "pack needs stored data.*draws random numbers"),
        (lambda data: FastFeed(data, 2, vocab_size=9), "vocab_size needs stored data"),
        (lambda data: FastFeed(data, 2, residency="device"), "residency='device' needs stored data"),
    ],
)
def test_no_builder_or_argument_freezes_a_random_dataset(make, message):
    with pytest.raises(ValueError, match=message):
        make(Made(9, lambda index: {"input_ids": torch.randint(9, (3,))}))


def test_the_dataset_is_the_users_own_or_else_the_feeds_rows():
    for dataset in (TensorDataset(torch.rand(9, 2)), noisy_numbers(), [[1, 2], [3, 4, 5]]):
        assert FastFeed(dataset, 2).dataset is dataset
    rows = FastFeed(numbered(9), 2, device="cpu").dataset
    assert [row["input_ids"].tolist() for row in rows] == numbered(9).tolist()
    assert len(FastFeed([[1, 2]] * 6, 2, seq_len=4, pack=True).dataset) == 3
    assert_same(FastFeed(windows(torch.arange(9), 2, 1), 2).dataset[-1], (torch.tensor([6, 7]), torch.tensor([8])))


def test_a_subclass_may_keep_a_dataset_of_its_own():
    feed = FastFeed(numbered(9), 2)
    feed.dataset = "mine"
    assert feed.dataset == "mine"


@pytest.mark.slow
def test_the_first_load_of_a_process_takes_no_import_for_the_datasets_draws():
    script = """
import random, torch, fastfeed
state = random.getstate()
feed = fastfeed.FastFeed(torch.utils.data.Subset(torch.rand(9, 2), range(5)), 2, device="cpu")
assert feed.nbytes and random.getstate() == state, feed
"""
    python("-c", script)

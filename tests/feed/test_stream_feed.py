"""What a StreamFeed serves, against plain Python and against a FastFeed over the same items."""

import copy
import gc
import itertools
import json
import os
import pickle
import threading
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
import torch

from fastfeed import FastFeed, StreamFeed, chats, fuse, hints, watch
from fastfeed.feed.stream import windows, worker
from tests.support.chat_samples import chat_tokenizer
from tests.support.oracles import IGNORE, column, no_waits, no_warnings, numbered, numbers, plain, shuffled, tiny_llama
from tests.support.processes import python
from tests.support.streams import DOCUMENTS, pairs, stream, targets, workers

TEXTS = [f"line {n} " + "ab " * (n % 9) for n in range(40)]
TURNS = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(30)]
ITEMS = {
    "arrays": [np.array(ids, np.uint16) for ids in DOCUMENTS],
    "tensors": [torch.tensor(ids) for ids in DOCUMENTS],
    "tuples": [tuple(ids) for ids in DOCUMENTS],
    "labels": [{"input_ids": ids, "labels": [IGNORE, *ids[1:-1], IGNORE]} for ids in DOCUMENTS],
    "masks": [{"input_ids": [*ids, 0], "attention_mask": [1] * len(ids) + [0]} for ids in DOCUMENTS],
    "text": [*TEXTS, *[""] * 200, "README.md"],
    "records": [{"text": text} for text in TEXTS],
    "prompts": [{"prompt": text, "completion": "yes"} for text in TEXTS],
    "chats": [{"messages": turns} for turns in TURNS],
    "turns": TURNS,
    "chats and text": [
        each for turns, text in zip(TURNS, TEXTS[::-1], strict=False) for each in ({"text": text}, turns)
    ],
    "chats and prompts": [{"messages": TURNS[0]}, *({"prompt": text, "completion": "yes"} for text in TEXTS)],
    "numbers": [{"prompt": text, "completion": n or "none"} for n, text in enumerate(TEXTS)],
    "end marks": [{"question": text * 3, "answer": "yes</s>"} for text in TEXTS],
}


@pytest.mark.parametrize("window", [1, 25, 60, 10_000])
@pytest.mark.parametrize("pack", [False, True])
def test_every_target_is_served_once_and_only_the_last_batch_is_short(window, pack):
    batches = list(stream(window=window, pack=pack, batch_size=5))
    assert targets(batches) == pairs(DOCUMENTS)
    assert {batch["input_ids"].shape for batch in batches[:-1]} == {(5, 8)}


def test_a_stream_of_one_window_has_the_batches_of_a_fastfeed():
    feeds = stream(window=10_000, pack=True, seed=3), FastFeed(DOCUMENTS, 3, seq_len=8, pack=True, seed=3, device="cpu")
    for _ in range(2):
        assert plain(feeds[0]) == plain(feeds[1])


@pytest.mark.parametrize("kind", ITEMS)
def test_items_of_every_kind_give_the_targets_of_a_list(kind, tokenizer):
    ours, theirs = (None if kind in list(ITEMS)[:5] else copy.deepcopy(tokenizer) for _ in range(2))
    with no_warnings():
        served = targets(stream(ITEMS[kind], window=30, seq_len=160, pack=True, tokenizer=ours))
    assert served == targets(FastFeed(ITEMS[kind], 3, device="cpu", seq_len=160, pack=True, tokenizer=theirs))
    assert getattr(ours, "chat_template", None) == getattr(theirs, "chat_template", None)


@pytest.mark.parametrize("in_arrow", [False, True])
def test_chats_of_a_stream_teach_what_chats_of_a_list_teach(in_arrow):
    def answer(**arguments):
        return [{"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}]

    records = [{"problem": f"q{n}", "solution": answer(**{"xy"[n % 2]: n})} for n in range(12)]
    source = pytest.importorskip("datasets").Dataset.from_list(records).to_iterable_dataset() if in_arrow else records
    arguments = {"system": "Be brief.", "fields": {"question": "problem", "answer": "solution"}}
    tokenizer = chat_tokenizer("tools")
    expected = targets(FastFeed(chats(records, tokenizer, **arguments), 3, device="cpu"))
    feed = stream(chats(source, tokenizer, **arguments), seq_len=128, window=9)
    assert targets(feed) == targets(pickle.loads(pickle.dumps(feed))) == expected


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("fields", [None, {"messages": "talk"}])
def test_chats_of_a_stream_may_begin_and_end_with_windows_of_plain_text(fields, in_files, tmp_path):
    parts = [ITEMS["records"], [{"talk" if fields else "messages": turns} for turns in TURNS], ITEMS["records"]]
    paths = [tmp_path / f"{at}.jsonl" for at in range(3)]
    for path, part in zip(paths, parts, strict=True):
        path.write_text("\n".join(map(json.dumps, part)))
    given = chats(paths if in_files else [*itertools.chain(*parts)], chat_tokenizer(), fields=fields)
    assert targets(stream(given, seq_len=64, window=30)) == targets(FastFeed(given, 3, seq_len=64, device="cpu"))


def test_chats_of_a_stream_refuse_a_source_with_no_conversation_and_a_mistyped_field():
    with pytest.raises(ValueError, match="is no conversation"):
        list(stream(chats(ITEMS["records"], chat_tokenizer()), seq_len=64, window=30))
    with pytest.raises(ValueError, match="the data has no field 'tlak'"):
        next(iter(stream(chats([{"talk": TURNS[0]}] * 30, chat_tokenizer(), fields={"messages": "tlak"}), window=30)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("prompts", [ITEMS["prompts"], [{"text": "q a", "messages": turns} for turns in TURNS]])
def test_chats_after_prompts_that_were_served_as_text_are_refused_with_a_cure_that_works(prompts):
    source, tokenizer = ITEMS["records"] + prompts + ITEMS["chats"], chat_tokenizer()
    with pytest.raises(ValueError, match=r"pass chats\(source, tokenizer\)"):
        list(stream(source, tokenizer=tokenizer, seq_len=160, window=30))
    expected = targets(FastFeed(source, 3, tokenizer=tokenizer, seq_len=160, device="cpu"))
    assert targets(stream(chats(source, tokenizer), seq_len=160, window=30)) == expected


def test_interleaved_chats_and_text_are_both_learnt():
    datasets = pytest.importorskip("datasets")
    kinds = ITEMS["chats"], ITEMS["records"]
    mixed = datasets.interleave_datasets(
        [datasets.Dataset.from_list(each).to_iterable_dataset() for each in kinds],
        stopping_strategy="all_exhausted_without_replacement",
    )
    options = {"tokenizer": chat_tokenizer(), "seq_len": 64}
    with no_warnings():
        assert targets(stream(mixed, **options)) == targets(b for each in kinds for b in stream(each, **options))


@pytest.mark.parametrize("read", [{"text": "ten words"}, {"messages": TURNS[0]}, {"input_ids": [1, 2, 3]}])
def test_a_field_that_nothing_reads_is_dropped_at_once_and_cuts_no_window(read):
    alive = weakref.WeakSet()
    most = []

    class Page(str):
        __hash__ = object.__hash__

    def records():
        for _ in range(40):
            alive.add(page := Page("x" * 1000))
            most.append(len(alive))
            yield read | {"html": page, "jpg": b"1" * 1000, "deep": nested(2000)}

    options = {"tokenizer": chat_tokenizer(), "seq_len": 64, "pack": True, "window": 1000}
    with pytest.warns(UserWarning, match="'html'"):
        assert plain(stream(records, **options)) == plain(stream([read] * 40, **options))
    assert max(most) <= 3


def nested(depth):
    value = ["a"]
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("first", [0, 3])
def test_an_item_that_is_nested_too_deeply_is_named(first):
    items = [*ITEMS["chats"][:first], {"messages": nested(2000)}]
    with pytest.raises(ValueError, match=f"item {first} of the source is nested too deeply"):
        list(stream(items, tokenizer=chat_tokenizer()))


@pytest.mark.parametrize("limit", ["MOST_EMPTY_WINDOWS", "MOST_EMPTY_ITEMS"])
@pytest.mark.parametrize("blank", [{"text": ""}, []])
def test_endless_blanks_are_refused(monkeypatch, tokenizer, limit, blank):
    monkeypatch.setattr(windows, limit, 20)
    with pytest.raises(ValueError, match=r"items 0 to .* are all blank"):
        next(iter(stream(lambda: itertools.repeat(blank), window=5, tokenizer=tokenizer)))


def test_the_loops_own_calls_of_the_tokenizer_do_not_reach_the_workers(tokenizer):
    own = copy.deepcopy(tokenizer)
    feed = stream(TEXTS, tokenizer=own)
    own.add_tokens(["ab"])
    assert targets(feed) == targets(stream(TEXTS, tokenizer=tokenizer))


def test_items_may_be_files(tmp_path, tokenizer):
    paths = [tmp_path / f"{n}.txt" for n in range(6)]
    for path, text in zip(paths, TEXTS, strict=False):
        path.write_text(text * 9)
    expected = targets(FastFeed(paths, 3, tokenizer=tokenizer, seq_len=8, device="cpu"))
    for items in (paths, [str(path) for path in paths]):
        assert targets(stream(items, tokenizer=tokenizer, window=20)) == expected


@pytest.mark.parametrize("count", [97, 100, 129])
def test_a_flat_stream_loses_no_target_at_an_edge_or_at_its_end(count):
    ids = list(range(count))
    batches = list(stream(ids, window=30, shuffle=False))
    assert targets(batches) == pairs([ids])
    assert numbers(batches) == ids[:-1:8]


def test_a_flat_stream_is_cut_into_the_same_documents_as_a_list():
    ids = [token for document in DOCUMENTS for token in [*document, 0]]
    rows = column(stream(ids, eos_id=0, shuffle=False))
    assert rows == column(FastFeed(ids, 3, seq_len=8, eos_id=0, shuffle=False, device="cpu"))


def test_padded_rows_are_stripped_but_a_lone_document_is_not_taken_for_one():
    rows = [[*ids[:5], *[0] * (6 - len(ids[:5]))] for ids in DOCUMENTS]
    assert targets(stream(rows, pad_id=0)) == pairs([ids[:5] for ids in DOCUMENTS])
    documents = [[1, 2, 3, 0], [4, 5], [6, 7, 0]]
    assert targets(stream(documents, pad_id=0, window=1)) == pairs(documents)


@pytest.mark.parametrize(
    ("good", "bad", "options"),
    [
        ({"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [3, 4], "labels": [IGNORE] * 2}, {}),
        ([1, 2], [3] * 99, {"overflow": "drop"}),
        (TURNS[0], TURNS[0][:1], {}),
        (TURNS[0], [TURNS[0][0] | {"content": "long " * 99}, TURNS[0][1]], {}),
    ],
)
def test_a_window_with_nothing_to_learn_is_left_out_with_a_warning(good, bad, options, tokenizer):
    options = options | {"tokenizer": copy.deepcopy(tokenizer), "seq_len": 64, "window": 1}
    with pytest.warns(UserWarning, match="a window is left out") as said:
        served = targets(stream([good, good, bad, bad, good], **options))
    assert len(said) == 1
    assert served == targets(stream([good] * 3, **options))


def test_drop_last_drops_only_at_the_streams_end():
    assert numbers(stream(list(numbered(23)), 5, window=28, drop_last=True, shuffle=False)) == list(range(20))


def test_rows_are_shuffled_within_their_window_and_anew_in_each_epoch():
    feed = stream(list(numbered(30)), window=40)
    first, second = numbers(feed), numbers(feed)
    windows = [first[low : low + 10] for low in (0, 10, 20)]
    assert windows[0] == [shuffled(position, 10, 0, 0) for position in range(10)]
    assert [sorted(window) for window in windows] == torch.arange(30).view(3, 10).tolist()
    assert [number - 10 for number in windows[1]] != windows[0]
    assert second != first
    feed.set_epoch(0)
    assert numbers(feed) == first


@pytest.mark.parametrize("world_size", [2, 3, 7])
@pytest.mark.parametrize("window", [10, 60])
def test_ranks_take_equal_steps_and_together_serve_those_of_one_process(world_size, window):
    shares = [list(stream(window=window, rank=rank, world_size=world_size)) for rank in range(world_size)]
    steps = list(zip(*shares, strict=True))
    assert all(len({batch["labels"].shape for batch in step}) == 1 for step in steps)
    assert [targets(step) for step in steps] == [targets([b]) for b in stream(batch_size=3 * world_size, window=window)]


def test_a_rank_with_no_row_left_gets_filler():
    [batch] = stream([[1, 2]], rank=1, world_size=2)
    assert batch["labels"].tolist() == [[IGNORE] * 8]


@pytest.mark.parametrize("make", [lambda rows: stream(rows, 2, window=8), lambda rows: FastFeed(rows, 2, device="cpu")])
def test_repeat_serves_epoch_after_epoch_and_the_state_follows_it(make):
    rows = list(numbered(5))
    feed, by_epoch, resumed = make(rows), make(rows), make(rows)
    expected = [numbers([batch]) for _ in range(4) for batch in by_epoch]
    for step, batch in enumerate(itertools.islice(feed.repeat(), 8)):
        assert numbers([batch]) == expected[step]
        resumed.load_state_dict(feed.state_dict())
        assert [numbers([batch]) for batch in itertools.islice(resumed.repeat(), 4)] == expected[step + 1 : step + 5]


def test_a_warning_is_given_once_and_points_at_the_loop():
    feed = stream([{"input_ids": ids, "url": "a"} for ids in DOCUMENTS])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        list(feed), list(feed)
    assert [(each.filename, "['url']" in str(each.message)) for each in said] == [(__file__, True)]


def test_a_warning_is_given_once_whatever_its_count_and_place(tokenizer):
    items = [turns[:1] if n in (1, 9, 10) else turns for n, turns in enumerate(TURNS)]
    with pytest.warns(UserWarning, match="no answer to learn") as said:
        list(stream(items, tokenizer=copy.deepcopy(tokenizer), seq_len=64, window=30))
    assert len(said) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stream(iter(DOCUMENTS)), "more than once.*lambda"),
        (lambda: stream("data.txt"), "FastFeed takes paths"),
        (lambda: stream({"train": []}), "one split"),
        (lambda: stream(lambda: 3), "returned a int"),
        (lambda: stream([]), "gave no item"),
        (lambda: stream([[], []]), "makes no batch"),
        (lambda: stream(batch_size=999, drop_last=True), "makes no batch"),
        (lambda: stream(["some text"]), "pass tokenizer="),
        (lambda: stream([*DOCUMENTS, None]), "item 60 of the source is None"),
        (lambda: stream([[1, 2], [1.5, 2]]), "1.5"),
        (lambda: stream([{"x": 1.0}]), "not language-model data"),
        (lambda: stream(vocab_size=300), "(?s)outside the vocabulary.*window that begins at item [1-9]"),
        (lambda: stream(window=0), "window=0"),
        (lambda: stream(collate_fn=print), "no `collate_fn`"),
        (lambda: stream()[0], "no rows to index"),
        (lambda: FastFeed(iter(DOCUMENTS), 2), "StreamFeed"),
        (lambda: FastFeed(lambda: DOCUMENTS, 2), "StreamFeed"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cure(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(make())
    assert not workers()


def test_a_function_that_returns_a_used_iterator_is_refused():
    once = iter(DOCUMENTS)
    feed = stream(lambda: once)
    next(iter(feed))
    with pytest.raises(ValueError, match="the same list_iterator again"):
        list(feed)


def test_a_feed_has_no_length_and_can_be_pickled():
    feed = StreamFeed(DOCUMENTS, 3, seq_len=8, window=60, device="cpu", num_workers=2)
    list(feed)
    assert not hasattr(feed, "__len__")
    assert "windows of 60 tokens" in repr(feed)
    assert plain(pickle.loads(pickle.dumps(feed))) == plain(feed)


def endless():
    return ([n % 90, 1, 2, 3] for n in itertools.count())


@pytest.mark.parametrize("way", ["break", "raise", "collect"])
def test_leaving_the_loop_ends_the_thread_and_closes_the_source(way):
    closed = []

    def source():
        try:
            yield from endless()
        finally:
            closed.append(True)

    feed = stream(source)
    if way == "collect":
        cycle = [feed.repeat()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
    elif way == "break":
        for _ in feed:
            break
    else:
        with pytest.raises(ZeroDivisionError):
            [1 / 0 for _ in feed]
    assert closed
    assert not workers()


def test_a_source_that_blocks_holds_up_neither_ready_batches_nor_the_loops_end(monkeypatch):
    monkeypatch.setattr(worker, "PATIENCE", 0.01)
    gate = threading.Event()

    def source():
        yield from itertools.islice(endless(), 15)
        gate.wait()
        yield from endless()

    assert len(list(itertools.islice(stream(source), 5))) == 5
    gate.set()
    for thread in workers():
        thread.join(30)
    assert not workers()


@pytest.mark.slow
def test_a_program_exits_while_its_source_blocks():
    script = """
import threading, fastfeed
fastfeed.feed.stream.worker.PATIENCE = 0.1
def source():
    yield from [[1, 2]] * 9
    threading.Event().wait()
batches = iter(fastfeed.StreamFeed(source, 1, seq_len=2, window=8, device="cpu"))
next(batches)
"""
    python("-c", script, timeout=120)


def test_the_source_is_read_only_one_window_ahead():
    count = itertools.count()
    feed = stream(lambda: ([next(count), 1, 2, 3] for _ in itertools.count()), 5, window=40)
    assert all(state["position"] for state in (feed.state_dict() for _ in itertools.islice(feed, 4)))
    assert next(count) <= 30


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files")
def test_memory_and_open_files_are_flat_in_the_streams_length(tokenizer):
    batches = iter(stream(lambda: itertools.cycle(TEXTS), 16, tokenizer=tokenizer, seq_len=256, window=2000, pack=True))

    def after(steps):
        files = max(len(os.listdir("/proc/self/fd")) for _ in itertools.islice(batches, steps))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], files

    after(2)
    tracemalloc.start()
    try:
        memory, files = zip(after(3), after(8), after(8), strict=True)
    finally:
        tracemalloc.stop()
    # A leak grows in both stretches. One alone may catch the worker in the middle of a window.
    assert np.diff(memory).min() < 100_000  # a window takes about 25,000 bytes, and its batches 250,000
    assert files[-1] <= files[0] + 2


@pytest.mark.parametrize("options", [{"pack": True}, {"output": "pair"}, {"residency": "host"}, {"backend": "torch"}])
def test_a_device_serves_the_cpus_batches_without_synchronizing(device, options):
    items = ITEMS["labels"][:14]
    options = options | {"window": 30, "overflow": "split"}
    feed = stream(items, device=device, **options)
    with no_waits(device):
        batches = list(feed)
        next(iter(feed))  # a pass that is left with work in flight
    assert all(batch[0 if "output" in options else "labels"].device == device for batch in batches)
    assert plain(batches) == plain(stream(items, **options))


@pytest.mark.kernels
def test_all_windows_are_uploaded_on_one_side_stream(monkeypatch):
    from tests.gpusim.cuda import Card

    with Card():
        feed = stream(DOCUMENTS[:14], device="cuda:1", window=30)
        pin, used = torch.Tensor.pin_memory, []
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: used.append(torch.cuda.current_stream(1)) or pin(t))
        list(feed), list(feed)
        monkeypatch.undo()
        assert len(set(used)) == 1
        assert used[0] is not torch.cuda.current_stream(1)


@pytest.mark.parametrize("window", [10, 60])
def test_every_batch_has_a_true_hint_at_an_edge_too(window):
    with torch.inference_mode():
        batches = list(stream(ITEMS["labels"][:20], 4, window=window, pack=True, seq_len=16))
    for batch, rows in itertools.product(batches, [slice(None), slice(-1, None)]):
        positions, labels = batch["position_ids"][rows], batch["shift_labels"][rows]
        starts = [*(positions.flatten() == 0).nonzero().flatten().tolist(), positions.numel()]
        assert sorted(hints.served(positions).documents().runs) == sorted(np.diff(starts))
        assert hints.most_targets(labels, IGNORE) == (labels != IGNORE).sum()
        assert hints.most_targets(positions, IGNORE) is None
        assert not labels.is_inference()


def test_a_fused_model_under_watch_has_the_loss_of_the_documents_one_by_one(capsys):
    documents = [[1 + token % 90 for token in ids] for ids in DOCUMENTS[:16]]
    model = tiny_llama()
    alone = sum(model(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1) for ids in documents)
    fuse(model)
    feed = watch(stream(documents, seq_len=16, window=30, pack=True), steps=2)
    assert sum(model(**batch, num_items_in_batch=1).loss for batch in feed).item() == pytest.approx(alone.item(), 1e-4)
    assert feed.report is not None

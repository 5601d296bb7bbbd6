"""A state, run or checkpoint whose data a release misread goes on with the correct reading, and says so once."""

import json
import shutil
import warnings

import pytest
import torch

from fastfeed import FastFeed, chats
from fastfeed.cli.train import held_out, job
from fastfeed.migrations import runs, states
from tests.released import cases, misread, misread_later
from tests.support.chat_samples import chat_tokenizer
from tests.support.oracles import column, no_warnings, plain
from tests.support.releases import FIRST, SECOND, THIRD, pinned
from tests.support.runs import as_version, checkpoint, settings_of

pytestmark = [
    pytest.mark.model,
    pytest.mark.filterwarnings(
        "ignore:.*(chat template|are split at seq_len|not read as training data|fields are left out|looks like)",
        "ignore:.*(labelled false, which|leave out the columns)",
    ),
]

CORRECTED = "goes on with the correct reading"


def load_with_one_notice(feed, state, change):
    with warnings.catch_warnings(record=True, action="always") as said:
        feed.load_state_dict(state)
        feed.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    [message] = [str(each.message) for each in said]
    assert change in message and CORRECTED in message


@pytest.mark.parametrize("name", misread.FEEDS)
def test_a_state_of_misread_chats_goes_on_from_its_place_with_the_correct_masks(name):
    resumed, new = misread.feed(name), misread.feed(name)
    load_with_one_notice(resumed, pinned(SECOND, "misread_states.json")[name], "checked loss masks")
    new.skip(2)
    assert resumed.state_dict() == new.state_dict() and plain(list(resumed)) == plain(list(new))


@pytest.mark.parametrize(
    ("name", "change"),
    {
        "long.txt": "tokenized as one text",
        "ended.jsonl": "no longer added again",
        "quotes.tsv": "quotation marks",
        "padded.pt": "padding is now stripped",
        "packed.pt": "packed elsewhere",
        "linked": "read once",
    }.items(),
)
def test_a_state_of_other_misread_data_keeps_its_seed_and_epoch(tmp_path, name, change):
    path, options = cases.misread_inputs(tmp_path)[name]
    feed = FastFeed(path, 1, **options)
    load_with_one_notice(feed, pinned(FIRST, "revised_states.json")[name] | {"epoch": 3}, change)
    assert (feed.state_dict()["seed"], feed.state_dict()["epoch"]) == (7, 3)
    with no_warnings():
        for release in (SECOND, THIRD):
            feed.load_state_dict(pinned(release, "revised_states.json")[name])


@pytest.mark.parametrize("trait", misread_later.DATA)
def test_a_state_of_data_that_the_last_release_misread_goes_on_and_a_newer_one_is_refused(tmp_path, trait):
    feed, state = misread_later.feed(trait, tmp_path), pinned(THIRD, "misread_states.json")[trait]
    load_with_one_notice(feed, state, states.CORRECTIONS[trait])
    assert feed.state_dict()["seed"] == 7 and 0 < feed.state_dict()["position"] <= 4
    load_with_one_notice(feed, state | {"version": 5}, states.CORRECTIONS[trait])  # as its pickled feed gives it
    with pytest.raises(ValueError, match="saved for other data"):
        feed.load_state_dict(state | {"version": 5, "data": state["data"] | {"sample": "0123-4567"}})


@pytest.mark.parametrize("name", list(misread_later.SOURCES)[:-1])
def test_a_released_stream_ends_a_later_epoch_in_the_order_that_it_began_in(name):
    saved = pinned(THIRD, "misread_states.json")[f"stream of {name}"]
    feed, again = misread_later.stream(name), misread_later.stream(name)
    feed.load_state_dict(saved["state"])
    first = next(iter(feed))
    again.load_state_dict(feed.state_dict())
    assert [row[:2] for row in column([first, *again])] == saved["rows"]


def test_a_released_stream_of_misread_records_goes_on_in_its_window_with_the_correct_reading():
    saved = pinned(THIRD, "misread_states.json")["stream of bad examples"]
    feed = misread_later.stream("bad examples")
    feed.load_state_dict(saved["state"])
    with pytest.warns(UserWarning, match=CORRECTED):
        numbers = [int(chat_tokenizer().decode(row[1:3])) for row in column(feed)]
    first, last = saved["state"]["window"]["start"]["items"], 40
    assert first <= min(numbers) < last and len(set(numbers)) == len(numbers)
    assert all(n % 3 for n in numbers) and {n for n in range(last, 60) if n % 3} <= set(numbers)


def test_a_correction_that_cannot_be_told_from_an_edit_is_refused_with_the_way_to_go_on(tmp_path):
    path, options = cases.misread_inputs(tmp_path)["answers.jsonl"]  # other tokens, but just as many
    with pytest.raises(ValueError, match=r"pass seed=7 and call set_epoch\(0\)"):
        FastFeed(path, 1, **options).load_state_dict(pinned(FIRST, "revised_states.json")["answers.jsonl"])


def test_the_position_keeps_its_share_of_an_epoch_that_has_grown():
    before = {"tokens": 400, "documents": 40, "seq_len": 20, "pack": False, "sample": "a"}
    state = {"epoch": 2, "position": 10, "data": before, "weights": [[0, [1]], [60, [2]]]}
    moved = states.on_corrected_data(state, before | {"tokens": 500, "documents": 80}, 80)
    assert (moved["epoch"], moved["position"], moved["weights"]) == (2, 20, [[0, [1]], [120, [2]]])


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda release: release.name)
def test_chats_that_were_read_correctly_resume_with_no_word(release):
    feed = FastFeed(chats(cases.CHATS, chat_tokenizer()), 3, device="cpu")
    with no_warnings():
        feed.load_state_dict(pinned(release, "states.json")["chats"]["state"])


def test_data_that_has_changed_is_still_refused(tmp_path):
    def refuses(release, name, data, **options):
        with no_warnings(), pytest.raises(ValueError, match="saved for other data"):
            FastFeed(data, 3, device="cpu", **options).load_state_dict(pinned(release, "states.json")[name]["state"])

    tokenizer = str(FIRST / "model")
    refuses(THIRD, "chats", chats(cases.CHATS[::-1], chat_tokenizer()))
    refuses(SECOND, "chats", chats(cases.CHATS, chat_tokenizer()), seq_len=100)
    refuses(SECOND, "chats", chats(cases.CHATS[:5], chat_tokenizer()), seq_len=256)
    refuses(SECOND, "chats", chats(cases.CHATS * 5, chat_tokenizer()))
    refuses(THIRD, "rows", chats(cases.CHATS, chat_tokenizer()))
    refuses(FIRST, "rows", cases.ROWS + 1)
    longer = [record | {"prompt": f"What is {record['prompt']}"} for record in cases.RECORDS]
    for records in (cases.RECORDS[::-1], cases.RECORDS[1:], longer):
        refuses(FIRST, "records", records, tokenizer=tokenizer)


@pytest.mark.parametrize(("version", "notices"), [(1, 1), (2, 0)])
def test_a_trainer_checkpoint_from_before_masks_were_checked_says_so_once(tmp_path, version, notices):
    pytest.importorskip("accelerate")
    folder = shutil.copytree(THIRD / "trainer_on_chats", tmp_path / "trainer")
    path = folder / "checkpoint-2/trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["fastfeed"]["version"] = version
    path.write_text(json.dumps(state))
    with warnings.catch_warnings(record=True, action="always") as said:
        rows = [cases.chats_under_trainer(folder, steps, resume=True) for steps in (4, 5)]
    assert rows[0] == pinned(THIRD, "trainer_chat_rows.json")["rows"]
    assert sum("misread" in str(each.message) for each in said) == notices


@pytest.mark.parametrize(("release", "run"), [(FIRST, "run_on_quoted"), (SECOND, misread.RUN)], ids=["text", "chats"])
def test_a_run_on_misread_data_keeps_its_weights_optimizer_and_step(command, tmp_path, monkeypatch, release, run):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    before = checkpoint(tmp_path / "copy" / run)

    def resume(*options):
        status, out, err = command("train", "--resume", "--out", run, "--device", "cpu", *options)
        assert status == 0, err
        return out, err.count(CORRECTED)

    assert resume("--steps", 3)[1] == 1
    after = checkpoint(tmp_path / "copy" / run)
    torch.testing.assert_close(after["model"], before["model"], atol=0, rtol=0)
    for at, state in before["optimizer"]["state"].items():
        assert all(
            torch.equal(after["optimizer"]["state"][at][name], state[name]) for name in ("exp_avg", "exp_avg_sq")
        )
    assert after["history"]["superseded"] == before["history"]["validation"]
    assert after["history"]["training"] == before["history"]["training"]
    out, notices = resume("--steps", 6)
    assert notices == 0 and "resuming after step 3 of 6" in out


def test_a_run_on_misread_chats_still_refuses_another_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "copy"))
    (tmp_path / "other.json").write_text(json.dumps(pinned(SECOND, "misread.json")[::-1]))
    status, _, err = command("train", tmp_path / "other.json", "--resume", "--out", misread.RUN, "--device", "cpu")
    assert status == 1 and "began with other data" in err


def test_a_run_on_misread_chats_keeps_its_held_out_conversations(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "copy"))
    expected = pinned(SECOND, "misread_held_out.json")["numbers"]
    # The release held out 95 tokens, as it would have under this limit. With a stop added to each, only 4 chats fit it.
    monkeypatch.setattr(job, "HELD_OUT_TOKENS_ELSEWHERE", 100)
    saved = pinned(SECOND, f"{misread.RUN}/run.json")
    saved["settings"]["most_held_out"] = 100
    (tmp_path / "copy" / misread.RUN / "run.json").write_text(json.dumps(saved))

    def validated(*options):
        return misread.held_out_numbers(lambda: command("train", "--device", "cpu", *options))

    assert validated("--resume", "--out", misread.RUN, "--steps", 4) == expected
    assert validated("--resume", "--out", misread.RUN, "--steps", 5) == expected
    assert settings_of(tmp_path / "copy" / misread.RUN)["held_out_count"] == len(expected)
    new = validated("misread.json", "--model", "misread_model", "--seq-len", 64, "--steps", 1, "--out", "new")
    assert set(new) < set(expected)


@pytest.mark.parametrize(("rows", "is_checkpointed"), [(4, False), (5, True)])
def test_a_run_whose_large_batches_were_checkpointed_unasked_stays_so(rows, is_checkpointed):
    saved = pinned(SECOND, "run_with_lora/run.json")
    settings, _ = runs.run_settings(saved["version"], saved["settings"] | {"batch_size": rows, "seq_len": 4096})
    assert settings["checkpointing"] is is_checkpointed


@pytest.mark.parametrize("version", [5, 8])
def test_a_run_that_learnt_bad_examples_goes_on_without_them_and_validates_on_no_trained_row(
    command, tmp_path, monkeypatch, version
):
    """A run on records without their labels stands for one of a release that did not read them."""
    monkeypatch.chdir(tmp_path)
    validated = []
    split = held_out.split
    monkeypatch.setattr(held_out, "split", lambda *given: validated.append(split(*given)) or validated[-1])

    def train(records, *options):
        (tmp_path / "a.json").write_text(json.dumps(records))
        return command("train", *options, "--out", "run", "--device", "cpu")

    records = [record | {"prompt": f"{n:03}"} for n, record in enumerate(misread_later.LABELLED * 5)]
    options = "a.json", "--model", THIRD / "model", "--seq-len", 16, "--steps", 1
    assert train([record | {"label": None} for record in records], *options)[0] == 0
    assert "began with other data" in train(records, "--resume", "--steps", 2)[2]
    as_version(tmp_path / "run", version)
    said = [train(records, "--resume", "--steps", steps) for steps in (2, 3)]
    assert [(status, err.count(CORRECTED)) for status, _, err in said] == [(0, 1), (0, 0)]
    first, *_, corrected, last = (each.held_out.numbering.numbers.tolist() for each in validated)
    assert corrected == last == [number for number in first if records[number]["label"]] != first

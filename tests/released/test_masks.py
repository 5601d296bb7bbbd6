"""A feed state or a Trainer checkpoint of release 67afed9 goes on with that release's masks, faults included."""

import copy
import json
import pickle

import pytest

from fastfeed import FastFeed, chats
from tests.released import cases, mask_cases
from tests.support.chat_samples import chat_tokenizer
from tests.support.oracles import no_warnings
from tests.support.releases import SECOND

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*chat template")]

PINNED = json.loads((SECOND / "masks.json").read_text())
AS_IT_BEGAN = "goes on with that release's tokens and masks"


def rest_of(feed):
    return mask_cases.as_text([*feed, next(iter(feed))])


@pytest.mark.parametrize("name", mask_cases.FEEDS)
def test_a_released_state_goes_on_as_it_began_also_when_it_is_saved_again(name):
    state = PINNED[name]["state"]
    for _ in range(2):
        feed = copy.deepcopy(mask_cases.feed(name))
        with pytest.warns(UserWarning, match=AS_IT_BEGAN):
            feed.load_state_dict(state)
        state = json.loads(json.dumps(feed.state_dict()))
        assert rest_of(feed) == PINNED[name]["batches"]


@pytest.mark.parametrize("name", mask_cases.FEEDS)
def test_a_new_state_has_the_corrected_masks_whatever_was_loaded_before(name):
    new, feed = mask_cases.feed(name), mask_cases.feed(name)
    new.skip(2)
    with pytest.warns(UserWarning, match=AS_IT_BEGAN):
        feed.load_state_dict(PINNED[name]["state"])
    feed.load_state_dict(new.state_dict())
    assert rest_of(feed) == rest_of(new) != PINNED[name]["batches"]


def test_chats_that_were_right_resume_with_no_word():
    feed = FastFeed(chats(cases.CHATS, chat_tokenizer()), 3, device="cpu")
    with no_warnings():
        feed.load_state_dict(json.loads((SECOND / "states.json").read_text())["chats"]["state"])
    assert feed.state_dict()["version"] == 3


def test_a_pickled_feed_has_no_records_to_read_again_and_says_so():
    feed = pickle.loads(pickle.dumps(mask_cases.feed("a stop is added")))
    with pytest.raises(ValueError, match="a release that read this data otherwise: chats"):
        feed.load_state_dict(PINNED["a stop is added"]["state"])


def test_a_trainer_checkpoint_keeps_the_rules_that_it_began_with(tmp_path):
    pytest.importorskip("accelerate")
    from tests.support.trainers import gpt2, notices, trained

    def run(steps, resume=None):
        feed = FastFeed(mask_cases.FEEDS["a stop is added"](), 1, seq_len=192, device="cpu")
        settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": steps}
        with notices() as said:
            trained(tmp_path, gpt2(n_embd=8, vocab_size=300, n_positions=192), feed, settings=settings, resume=resume)
        return any(AS_IT_BEGAN in str(line) for line in said)

    assert (run(1), run(2, resume=True)) == (False, False)
    path = tmp_path / "checkpoint-2/trainer_state.json"
    state = json.loads(path.read_text())
    record = state["stateful_callbacks"]["fastfeed"]
    assert (record.pop("chat_rules"), record["version"]) == (3, 2)
    record["version"] = 1
    path.write_text(json.dumps(state))
    assert (run(3, resume=True), run(4, resume=True)) == (True, True)

"""Chats whose masks release 67afed9 had wrong.

To pin their states and a run on them: `python -m tests.released.misread FOLDER`, with that release first on the path.
"""

import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from fastfeed import FastFeed, chats, mix, split
from tests.support.chat_samples import QUIRKS, quirky_tokenizer, turns
from tests.support.oracles import tiny_llama
from tests.support.real_templates import calling, result

RECORDS = [[*turns(f"Q{n}"), calling(n), result(n, "dry"), *turns("", "No.", "And?", f"A{n}")[1:]] for n in range(5)]
RUN = "run_on_misread_chats"
LACKS_STOPS = "ends a turn with the next role"


def described(template):
    return chats(RECORDS, quirky_tokenizer(QUIRKS[template]))


FEEDS = {
    "only the mask differs": lambda: described("closes a call with several tokens"),
    "a stop is added": lambda: described(LACKS_STOPS),
    "calls are spelt otherwise": lambda: split(described("wants arguments as text"), 1)[0],
    "a mixture": lambda: mix([described(LACKS_STOPS), [[5, 6, 7]] * 2], [2, 1]),
}


def feed(name):
    return FastFeed(FEEDS[name](), 1, seq_len=192, seed=7, output="pair", device="cpu")


def write_run_inputs():
    quirky_tokenizer(QUIRKS[LACKS_STOPS]).save_pretrained("misread_model")
    records = [turns(f"Question {n:02}", f"Ans {n:02}") for n in range(100)]
    records[0] = turns("Question 00", "Ans 00" + "!" * 20)
    Path("misread.json").write_text(json.dumps(records))


def held_out_numbers(run):
    """Calls `run`, and returns the numbers of the chats that it validates on."""
    parts = []
    build = FastFeed.__init__

    def spy(self, tokens, *arguments, **options):
        parts.append(tokens)
        build(self, tokens, *arguments, **options)

    with mock.patch.object(FastFeed, "__init__", spy):
        run()
    text = quirky_tokenizer(QUIRKS[LACKS_STOPS]).decode(parts[-1].ids[:].tolist())
    return [part[:2] for part in text.split("Question ")[1:]]


if __name__ == "__main__":
    from tests.released import write

    os.chdir(sys.argv[1])
    states = {}
    for name in FEEDS:
        list(itertools.islice(built := feed(name), 2))
        states[name] = built.state_dict()
    write.save_json("misread_states.json", states)
    torch.manual_seed(0)
    ends = {"vocab_size": 265, "eos_token_id": 256, "bos_token_id": 256, "max_position_embeddings": 128}
    tiny_llama(hidden_size=8, num_hidden_layers=1, **ends).save_pretrained("misread_model")
    write_run_inputs()
    arguments = ["misread.json", "--model", "misread_model", "--seq-len", "64", "--lora", "2"]
    held_out = held_out_numbers(lambda: write.write_run(arguments, RUN, "history_on_misread_chats.json"))
    write.save_json("misread_held_out.json", {"numbers": held_out})

"""Direct preference optimization with `log_probs`, which never holds a batch's logits.

    python examples/dpo.py preferences.json HuggingFaceTB/SmolLM2-135M-Instruct

Each record has `conversations`, a list of {"from", "value"} turns, and a `chosen` and a `rejected` answer.
"""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastfeed import AdamW, FastFeed, as_columns, log_probs

BETA = 0.1
SEQ_LEN = 512
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
SIDES = ("chosen", "rejected")


def tokenize(records, tokenizer):
    """Returns columns of ids and labels for the chosen and the rejected side. Only the answers are learnt."""
    table = {f"{side}_{name}": [] for side in SIDES for name in ("input_ids", "labels", "attention_mask")}
    for record in records:
        turns = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        if len(prompt) >= SEQ_LEN:
            print(f"left out a record whose prompt has {len(prompt)} tokens")
            continue
        for side in SIDES:
            answer = {"role": "assistant", "content": record[side]["value"]}
            ids = tokenizer.apply_chat_template([*turns, answer], return_dict=False)[:SEQ_LEN]
            table[f"{side}_input_ids"].append(ids)
            table[f"{side}_labels"].append([-100] * len(prompt) + ids[len(prompt) :])
            table[f"{side}_attention_mask"].append([1] * len(ids))
    return table


def answer_log_prob(model, ids, labels):
    """Assumes that the logits are just the output layer's result. Gemma 2 would need `softcap` here too."""
    hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state  # right padding needs no mask
    return log_probs(hidden[:, :-1], model.lm_head.weight, labels[:, 1:]).sum(1, dtype=torch.float64)


def dpo_loss(policy, reference, batch):
    gains = []
    for side in SIDES:
        answer = batch[f"{side}_input_ids"], batch[f"{side}_labels"]
        with torch.no_grad():
            before = answer_log_prob(reference, *answer)
        gains.append(answer_log_prob(policy, *answer) - before)
    return -F.logsigmoid(BETA * (gains[0] - gains[1])).mean()


def main(path, name):
    records = json.loads(Path(path).read_text(encoding="utf-8"))
    feed = FastFeed(as_columns(tokenize(records, AutoTokenizer.from_pretrained(name))), batch_size=2)
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    policy.to(feed.device).eval()  # no dropout
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = AdamW(policy.parameters(), 1e-6)
    for step, batch in enumerate(feed, 1):
        loss = dpo_loss(policy, reference, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}/{len(feed)}: loss {loss.item():.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

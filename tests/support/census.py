"""Holds a fused model against its unmodified self. Run as a module, it writes bench/results/census.md."""

import copy
import sys
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers

from fastfeed import FastFeed, fuse
from tests.support import toys
from tests.support.oracles import error, swapped_layers_on_the_cpu
from tests.support.processes import ROOT

TOLERANCE = 1e-5
DOCUMENTS = [[3 + (7 * length + 11 * at) % 90 for at in range(length)] for length in (9, 3, 12, 5, 2, 8, 7)]
TARGETS = {"causal": 0.9, "masked": 0.75, "seq2seq": 0.75}  # the share of those built that get the fused head


class Entry(NamedTuple):
    head: str  # "fused", "stock", "not built" or "WRONG"
    note: str = ""
    error: float = 0.0
    packing: str = ""  # for a causal model: "apart", "refused" or "WRONG"
    has_kernels: bool = False  # in any of its layers


def step(model, arguments):
    """The loss, and all gradients in one vector."""
    torch.manual_seed(0)
    loss = model(**arguments).loss.sum()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return loss, torch.cat([gradient.flatten() for gradient in gradients])


def has_fused_head(model, arguments):
    """Only one forward is profiled, since reading a profile takes far longer than a toy's step."""
    with torch.profiler.profile() as profile:
        model(**arguments)
    return any(event.name.startswith("fastfeed::linear") for event in profile.events())


def one_by_one(model, documents=DOCUMENTS):
    """The mean loss over the documents' targets, from an unmodified model's logits."""
    total = 0
    for document in documents:
        ids = torch.tensor([document], device=model.device)
        logits = model(input_ids=ids).logits[0, -len(document) : -1]
        total = total + F.cross_entropy(logits.double(), ids[0, 1:], reduction="sum")
    return total / sum(len(document) - 1 for document in documents)


def packed(device="cpu", documents=DOCUMENTS, seq_len=16):
    [batch] = FastFeed(documents, 8, seq_len=seq_len, pack=True, device=device)
    return batch


def examine(name, **overrides):
    try:
        stock = toys.toy(name, **overrides)
        calls = [toys.inputs(stock), toys.inputs(stock, padded=True)]
        expected = [step(copy.deepcopy(stock), arguments) for arguments in calls]
        assert all(tensor.isfinite().all() for result in expected for tensor in result), "its loss is not finite"
    except Exception as failure:
        return Entry("not built", type(failure).__name__)
    model = fuse(copy.deepcopy(stock))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("error", ".*plain torch takes over")
        actual = [step(copy.deepcopy(model), calls[1]), step(model, calls[0])][::-1]
        with swapped_layers_on_the_cpu():
            swapped = [fuse(copy.deepcopy(stock)) for _ in calls]
            actual += map(step, swapped, calls)
    worst = max(
        error(*pair) for results in zip(actual, 2 * expected, strict=True) for pair in zip(*results, strict=True)
    )
    said_so = any("gained nothing" in str(warning.message) for warning in caught)
    is_fused = not said_so and has_fused_head(model, calls[0])
    note = next(line for line in repr(model).splitlines() if "fastfeed loss" in line).split(": ", 1)[1]
    head = "WRONG" if not (worst <= TOLERANCE and (is_fused or said_so)) else "fused" if is_fused else "stock"
    is_causal = name in toys.KINDS["causal"].values() and not stock.config.is_encoder_decoder
    return Entry(head, note, worst, _packing(stock) if is_causal else "", "kernels for" in repr(swapped[0]))


@torch.no_grad()
def _packing(stock):
    stock.config.get_text_config().output_router_logits = False  # a router's loss is one of the whole batch
    try:
        loss = fuse(copy.deepcopy(stock).eval())(**packed()).loss
    except ValueError as refusal:
        return "refused" if "pack=False" in str(refusal) else f"WRONG: {refusal}"
    return "apart" if error(loss, one_by_one(stock.eval())) <= TOLERANCE else "WRONG"


def page(entries):
    largest = max(entry.error for entry in entries.values())
    lines = [
        "# Census of transformers' language models",
        "",
        "Every class in the three auto mappings, built at toy size with random weights, and held against its stock "
        f"self on a CPU in fp32, with transformers {transformers.__version__}. Loss and gradients must agree to "
        f"{TOLERANCE:.0e}, with and without padding, and with the swapped layers running their kernels' references "
        f"as well as not; the largest error was {largest:.1e}. A packed loss must equal "
        "that of the documents one by one, or be refused. `python -m tests.support.census` writes this page, "
        "and CI runs the classes in `tests/models/test_census.py`.",
        "",
        "| Mapping | Classes | Built | Fused head | Exact, with a warning | Wrong | Layer kernels ran |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for kind, mapping in toys.KINDS.items():
        heads = [entries[name].head for name in set(mapping.values())]
        built = len(heads) - heads.count("not built")
        wrong = sum("WRONG" in entries[name].head + entries[name].packing for name in set(mapping.values()))
        swapped = sum(entries[name].has_kernels for name in set(mapping.values()))
        fused = f"{heads.count('fused')} ({heads.count('fused') / built:.0%})"
        counts = [len(heads), built, fused, heads.count("stock"), wrong, swapped]
        lines.append(f"| {kind} | {' | '.join(map(str, counts))} |")

    groups = {
        "Fused head, and packed documents stay apart": lambda e: e.head == "fused" and e.packing == "apart",
        "Fused head, and packing is refused": lambda e: e.head == "fused" and e.packing == "refused",
        "Fused head, masked or sequence-to-sequence": lambda e: e.head == "fused" and not e.packing,
        "Not built: no toy config was found on which the stock model takes these inputs": lambda e: (
            e.head == "not built"
        ),
    }
    lines += ["", "## Without the fused head", "", "| Class | Why | Packing |", "| --- | --- | --- |"]
    for name, entry in entries.items():
        if not any(belongs(entry) for belongs in groups.values()):
            lines.append(f"| {name} | {entry.note.removeprefix('not fused, since ')} | {entry.packing} |")
    for title, belongs in groups.items():
        lines += ["", f"## {title}", "", ", ".join(name for name, entry in entries.items() if belongs(entry))]
    return "\n".join(lines) + "\n"


def shortfalls(entries):
    wrong = [name for name, entry in entries.items() if "WRONG" in entry.head + entry.packing]
    for kind, mapping in toys.KINDS.items():
        heads = [entries[name].head for name in set(mapping.values()) if entries[name].head != "not built"]
        if heads.count("fused") < TARGETS[kind] * len(heads):
            wrong.append(f"too few {kind} classes are fused")
    return wrong


def main(names):
    """With names, it only prints their entries."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    entries = {}
    for name in names or sorted({name for mapping in toys.KINDS.values() for name in mapping.values()}):
        try:
            entries[name] = examine(name)
        except Exception as failure:
            entries[name] = Entry("WRONG", repr(failure)[:200])
        print(name, *entries[name], sep=" | ", flush=True)
    if not names:
        (ROOT / "bench/results/census.md").write_text(page(entries))
        sys.exit(", ".join(shortfalls(entries)) or 0)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The programs whose results are pinned. They use released names only, so they run on every later version."""

import codecs
import inspect
import pkgutil

import torch

import fastfeed
from fastfeed import FastFeed, by_length, chats, in_16_bits, masked, mix, split, windows
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import byte_tokenizer, numbered, spacing_tokenizer

DOCUMENTS = [[5 + (7 * number + at) % 90 for at in range(1 + number * 5 % 13)] for number in range(24)]
LABELS = [[-100 if at < len(document) // 2 else token for at, token in enumerate(document)] for document in DOCUMENTS]
ROWS = torch.arange(22 * 4).view(22, 4)
PADDED = torch.tensor([document + [0] * (13 - len(document)) for document in DOCUMENTS])
RECORDS = [{"prompt": f"{number} + 1 =", "completion": f" {number + 1}"} for number in range(12)]
TEXT = " ".join(f"Line {number % 7} says hello." for number in range(20))
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CHATS = [turns(f"Q{n}", "Yes.", "And?" * (n % 3 + 1), f"A{n}", system="Be brief." * (n % 2)) for n in range(10)]
CALLS = [
    [
        *turns(f"Q{n}"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        answer,
    ]
    for n, (*_, answer) in enumerate(CHATS[:9])
]


class MaskingTokenizer:
    """As much of a tokenizer as `masked` needs."""

    pad_token_id = 0
    mask_token_id = 3
    all_special_ids = (0, 1, 2, 3)
    get_vocab = __call__ = None

    def __len__(self):
        return 100


def feeds(folder):
    """A function for each kind of feed state, which builds its feed from FastFeed's other arguments."""

    def of(data, **fixed):
        return lambda **options: FastFeed(data(), 3, **fixed, **options)

    classified = {"input_ids": DOCUMENTS, "label": list(range(24))}
    many = {"input_ids": DOCUMENTS * 3, "label": list(range(72))}  # more than one sorted run
    series = [torch.arange(2.0 * steps).view(steps, 2) / 4 for steps in (14, 2, 11)]
    return {
        "rows": of(lambda: ROWS),
        "unshuffled pairs": of(lambda: ROWS, shuffle=False, output="pair"),
        "second of two ranks": of(lambda: ROWS[:21], rank=1, world_size=2),
        "stream of wide ids": of(lambda: torch.arange(90) * 1000, seq_len=4, drop_last=True),
        "documents": of(lambda: DOCUMENTS, seq_len=8),
        "padded rows": of(lambda: PADDED, pad_id=0),
        "stream of documents": of(lambda: torch.arange(90) % 7, eos_id=6, seq_len=8),
        "packs": of(lambda: DOCUMENTS, seq_len=12, pack=True),
        "packs with a loss mask": of(lambda: {"input_ids": DOCUMENTS, "labels": LABELS}, seq_len=16, pack=True),
        "prepared file": of(lambda: folder / "prepared.safetensors"),
        "text file": of(lambda: folder / "text.txt", seq_len=32, tokenizer=str(folder / "model")),
        "records": of(lambda: folder / "records.jsonl", tokenizer=str(folder / "model")),
        "tuple": of(lambda: (ROWS / 2, ROWS[:, 0])),
        "ragged table": of(lambda: classified, pad_id=1),
        "by_length": of(lambda: by_length(many)),
        "masked": of(lambda: masked(DOCUMENTS, MaskingTokenizer(), 0.4)),
        "masked by_length": of(lambda: by_length(masked(DOCUMENTS, MaskingTokenizer()))),
        "in_16_bits": of(lambda: in_16_bits({"x": ROWS / 3})),
        "windows": of(lambda: windows(series, 3, 2)),
        "mixture": of(lambda: mix({"web": ROWS, "code": ROWS[:5] + 100}, {"web": 2, "code": 1})),
        "mixture of packs": of(lambda: mix([DOCUMENTS, DOCUMENTS[::3]], [1, 1]), seq_len=12, pack=True),
        "mixture of tables": of(lambda: by_length(mix([classified, many], [3, 1])), pad_id=1),
        "mixture on a rank": of(lambda: mix([ROWS, ROWS + 100], [1, 4]), rank=1, world_size=2),
        "mixture under new weights": reweighted,
        "split rows": of(lambda: split(ROWS, 0.25, seed=3)[0]),
        "held-out documents": of(lambda: split(DOCUMENTS, 10)[1], seq_len=16),
        "split stream": of(lambda: split(torch.arange(120), 0.2)[0], seq_len=8),
        "split windows": of(lambda: split(windows(series, 2, 1), 0.2)[0]),
        "split mixture": of(lambda: split(mix([ROWS, ROWS + 100], [1, 2]), 0.5)[0]),
        "chats": of(lambda: chats(CHATS, chat_tokenizer())),
        "chats with tool calls": of(lambda: chats(CALLS, chat_tokenizer("tools"))),
        "chats with no template": of(lambda: chats(CHATS, chat_tokenizer(None))),
        "packed export": of(lambda: chats(folder / "export.txt", chat_tokenizer(), me="B"), seq_len=96, pack=True),
    }


def reweighted(**options):
    """A mixture whose order depends on the weights of its first step, which only its state holds."""
    before, after = (FastFeed(mix([ROWS, ROWS + 100], weights), 3, **options) for weights in ([1, 0], [1, 2]))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    return after


def encoded_texts(folder):
    """Writes a text in each encoding that is read. Returns, for each, its tokens' fingerprint and the last of them."""
    western, other = "Così è la città: “5 €” per un caffè.\r\nAnd one more plain line.\n", "Привет, 世界 🙂\n"
    files = {
        "utf-8": (western + other).encode(),
        "utf-8 with a mark": codecs.BOM_UTF8 + other.encode(),
        "cp1252": western.encode("cp1252"),
        "cp1252 with one accent": b"A plain line with one caf\xe9.\n",
        "cp1252 with a late accent": b"plain\n" * 12_000 + b"caf\xe9\n",
        **{name: western.encode(name) for name in ("utf-16-le", "utf-16-be")},
        **{
            f"utf-{kind} with a mark": f"\ufeff{other}".encode(f"utf-{kind}")
            for kind in ("16-le", "16-be", "32-le", "32-be")
        },
    }
    ends = {}
    for name, content in files.items():
        (folder / f"{name}.txt").write_bytes(content)
        feed = FastFeed(folder / f"{name}.txt", 1, seq_len=100, shuffle=False, tokenizer=byte_tokenizer(), device="cpu")
        data = feed.state_dict()["data"]
        data["sample"] = data["sample"].partition("-")[0]  # the part that every release has
        ends[name] = {"data": data, "last row": feed.batch_at(len(feed) - 1)["input_ids"].tolist()}
    return ends


def trainer_run(folder, weights, steps, resume=None):
    """The first token of each row that Trainer is served from a mixture."""
    from tests.support.trainers import gpt2, trained

    feed = FastFeed(mix([numbered(9), numbered(11) + 50], weights), 4, device="cpu")
    settings = {"save_strategy": "steps", "save_steps": steps, "max_steps": steps, "seed": 5}
    return trained(folder, gpt2(n_embd=8), feed, settings=settings, resume=resume).seen


def chats_under_trainer(folder, steps, resume=None):
    """A sum of each row that Trainer is served from chats."""
    from tests.support.trainers import gpt2, trained

    feed = FastFeed(chats(CHATS, chat_tokenizer()), 2, device="cpu")
    settings = {"save_strategy": "steps", "save_steps": 2, "max_steps": steps}
    model = gpt2(n_embd=8, vocab_size=300, n_positions=128)
    sums = []
    model.register_forward_pre_hook(
        lambda _, __, batch: sums.extend(batch["input_ids"].sum(1).tolist()), with_kwargs=True
    )
    trained(folder, model, feed, settings=settings, resume=resume)
    return sums


def streams():
    """A function for each kind of stream, which builds its feed."""
    from fastfeed import StreamFeed

    def of(items, **options):
        return lambda: StreamFeed(lambda: iter(items), 3, window=40, seed=7, device="cpu", **options)

    return {
        "documents": of(DOCUMENTS, seq_len=8, pack=False),
        "packs": of(DOCUMENTS, seq_len=12, pack=True),
        "records": of(RECORDS, seq_len=16, tokenizer=byte_tokenizer()),
        "chats": of([{"messages": chat} for chat in CHATS], seq_len=128, tokenizer=chat_tokenizer()),
    }


def misread_inputs(folder):
    """Writes an input for each way in which c21d359 misread data. Returns (path, FastFeed's options) by name."""
    folder.mkdir(exist_ok=True)
    (folder / "answers.jsonl").write_text('{"prompt": "ask:\\n", "completion": "yes"}\n' * 3)
    (folder / "long.txt").write_text("ab\n" * 30_000)
    (folder / "ended.jsonl").write_text('{"text": "<s>ab</s>"}\n' * 3)
    (folder / "quotes.tsv").write_text('id\ttext\n1\t"ab\n2\tcd\n3\tef"\n4\tgh\n')
    torch.save([[5, 6, 0, 0], [7, 8, 9, 0]], folder / "padded.pt")
    torch.save(torch.tensor([[5, 2, 6, 7], [8, 9, 2, 5]]), folder / "packed.pt")
    (folder / "linked/v1").mkdir(parents=True)
    (folder / "linked/v1/a.txt").write_text("abc")
    (folder / "linked/latest").symlink_to("v1")
    options = {"padded.pt": {"pad_id": 0}, "packed.pt": {"eos_id": 2, "pack": True}}
    names = ["answers.jsonl", "long.txt", "ended.jsonl", "quotes.tsv", "padded.pt", "packed.pt", "linked"]
    return {name: (folder / name, {"tokenizer": spacing_tokenizer(), **options.get(name, {})}) for name in names}


PUBLIC = [
    *(f"fastfeed:{name}" for name in fastfeed.__all__),
    *(f"fastfeed:FastFeed.{name}" for name in ("set_epoch", "state_dict", "load_state_dict")),
    *(f"fastfeed:FastFeed.{name}" for name in ("batch_at", "origins", "skip")),
    "fastfeed:CrossEntropyLoss.forward",
    "fastfeed:LinearCrossEntropyLoss.forward",
    "fastfeed.integrations.accelerate:loader",
]


def signature(name):
    """[name, kind, default] for each parameter."""
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


def flags():
    """For each command, the words that name its options."""
    import typer

    from fastfeed.cli.app import app

    commands = typer.main.get_command(app).commands
    return {
        name: sorted(word for option in command.params for word in (*option.opts, *option.secondary_opts))
        for name, command in commands.items()
    }

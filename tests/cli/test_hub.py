"""The commands take a hub dataset's name. `datasets` does the real work here, on local files in place of the hub's."""

import json
import sys

import pytest

from tests.support import runs
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import tiny_llama

datasets = pytest.importorskip("datasets")
pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample

SPLITS = {
    "train": [{"question": f"Q{n}", "answer": "Yes."} for n in range(12)],
    "test": [{"question": "Q", "answer": "No"}],
}


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """What the hub was asked for."""
    monkeypatch.chdir(tmp_path)
    ends = {"vocab_size": 259, "eos_token_id": 256, "bos_token_id": 256}
    tiny_llama(max_position_embeddings=256, **ends).save_pretrained("llama")
    chat_tokenizer().save_pretrained("llama")
    for split, records in SPLITS.items():
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    load, names = datasets.load_dataset, []

    def from_hub(name, config):
        names.append((name, config))
        if name != "owner/sums":
            raise FileNotFoundError(f"Dataset {name!r} doesn't exist on the Hub")
        files = {split: f"{split}.json" for split in SPLITS if config != f"no-{split}"}
        return load("json", data_files=files, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    return names


def test_a_name_gives_what_its_training_split_gives_as_a_file(command, asked, tmp_path):
    assert (
        command("show", "owner/sums:main", "--model", "llama")[:2]
        == command("show", "train.json", "--model", "llama")[:2]
    )
    assert asked == [("owner/sums", "main")]
    assert command("prepare", "owner/sums", "--model", "llama")[0] == 0 and (tmp_path / "sums.safetensors").exists()


def test_a_run_validates_on_the_held_out_split_and_resumes_by_the_name(command, asked, tmp_path):
    options = "--device", "cpu", "--out", "run"
    status, out, err = command(
        "train", "owner/sums", "--validation", "owner/sums", "--model", "llama", "--steps", 1, *options
    )
    assert status == 0 and "real answer: No" in out and "names training data" not in err
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["data"] == ["owner/sums"]
    assert command("train", "--resume", "--steps", 2, *options)[0] == 0


@pytest.mark.parametrize(("name", "file"), [("owner/sums", "test.json"), ("owner/sums:no-test", "train.json")])
def test_eval_reads_the_held_out_split_if_there_is_one(command, asked, name, file):
    from_hub, from_file = (command("eval", data, "--model", "llama", "--device", "cpu")[:2] for data in (name, file))
    assert from_hub == from_file and from_hub[0] == 0


@pytest.mark.parametrize("path", ["trian.json", "books", "llama/books", "data/train.jsonl", "/no/such", "a/b/c"])
def test_a_mistyped_path_is_not_there_and_the_hub_is_not_asked(command, asked, path):
    status, _, err = command("show", path, "--model", "llama")
    assert status == 1 and f"{path} does not exist" in err and not asked


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/books", "data/books does not exist here, and does not load from the hub"),
        ("owner/sums:no-train", "only ['test']"),
    ],
)
def test_what_the_hub_lacks_is_named(command, asked, name, message):
    status, _, err = command("show", name, "--model", "llama")
    assert status == 1 and message in err


def test_without_datasets_the_path_is_not_there_and_the_extra_is_named(command, asked, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    status, _, err = command("show", "owner/sums", "--model", "llama")
    assert status == 1 and "owner/sums does not exist here" in err and "[datasets]" in err


KINDS = {
    "prompts": [{"prompt": f"Q{n}", "completion": " A", "label": n > 1} for n in range(9)],
    "parts": [{"messages": turns(question, 'Sì,\n"no"')} for question in ("Q", [{"type": "text", "text": "R"}])],
    "text and chats": [{"text": "Prose.", "score": 1}, {"messages": turns("Q", "A")}] * 3,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_its_hub_copy_and_what_prepare_makes_of_that_teach_the_same(command, asked, tmp_path, kind):
    for split in SPLITS:
        (tmp_path / f"{split}.json").write_text(json.dumps(KINDS[kind]))
    assert command("prepare", "owner/sums", "--model", "llama")[0] == 0
    shown = (command("show", name, "--model", "llama")[1] for name in ("train.json", "owner/sums", "sums.safetensors"))
    [documents] = {text.partition("Tokens in a document")[0] for text in shown}
    assert {"prompts": "[[ A<|end|>]]", "parts": '[[Sì,\n"no"<|end|>]]'}.get(
        kind, "[[Prose.<|endoftext|>]]"
    ) in documents

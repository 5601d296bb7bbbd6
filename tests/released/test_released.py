"""The two promises: programs written for a release keep working, and what it stored still opens."""

import shutil
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fastfeed import FastFeed, unfuse, watch
from tests.released import cases
from tests.support.oracles import IGNORE, column, error, gradients, numbered, plain
from tests.support.releases import FIRST, RELEASES, SECOND, THIRD, pinned

in_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def distinct(file):
    """(release, name) for each entry, unless an earlier release pinned the very same."""
    seen = []
    for release in RELEASES:
        for entry in pinned(release, file).items():
            if entry not in seen:
                seen.append(entry)
                yield pytest.param(release, entry[0], id=f"{release.name}-{entry[0]}")


@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("release", "name"), list(distinct("states.json")))
def test_a_released_state_goes_on_with_the_released_batches(device, backend, release, name):
    saved = pinned(release, "states.json")[name]
    feed = cases.feeds(release)[name](device=device, backend=backend)
    feed.load_state_dict(saved["state"])
    assert plain([*feed, next(iter(feed))]) == saved["batches"]


@pytest.mark.parametrize("name", cases.streams())
def test_a_released_stream_goes_on_with_the_released_batches(name):
    saved = pinned(THIRD, "streams.json")[name]
    feed = cases.streams()[name]()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of documents that are split
        feed.load_state_dict(saved["state"])
        assert plain(list(feed)) == saved["batches"]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_text_in_each_released_encoding_gives_the_released_tokens(tmp_path):
    assert cases.encoded_texts(tmp_path) == pinned(SECOND, "encodings.json")


@in_each_release
def test_a_released_prepared_file_opens_with_its_text_and_loss_mask(tokenizer, release):
    batches = list(FastFeed(release / "prepared.safetensors", 5, shuffle=False, tokenizer=tokenizer))
    texts = [tokenizer.decode(row, skip_special_tokens=True) for row in column(batches)]
    learnt = [tokenizer.decode([token for token in row if token != IGNORE]) for row in column(batches, "labels")]
    assert texts == [record["prompt"] + record["completion"] for record in cases.RECORDS]
    assert learnt == [record["completion"] + tokenizer.eos_token for record in cases.RECORDS]


@pytest.mark.model
@pytest.mark.parametrize(
    ("release", "variant"),
    [(FIRST, ""), (SECOND, ""), (SECOND, "_with_lora"), (THIRD, ""), (THIRD, "_with_lora")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_released_run_resumes_to_the_losses_that_it_would_have_had(command, tmp_path, monkeypatch, release, variant):
    if variant == "_with_lora":
        pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    status, out, err = command("train", "--resume", "--out", f"run{variant}", "--device", "cpu")
    assert status == 0 and "error" not in err and "misread" not in err and "resuming after step 3 of 6" in out
    validation = dict(torch.load(f"run{variant}/checkpoint.pt")["history"]["validation"])
    assert validation == pytest.approx(dict(pinned(release, f"history{variant}.json")["validation"]), rel=1e-4)


@pytest.mark.model
@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda release: release.name)
def test_a_released_trainer_checkpoint_goes_on_with_the_released_rows(tmp_path, release):
    pytest.importorskip("accelerate")
    folder = shutil.copytree(release / "trainer", tmp_path / "trainer")
    assert cases.trainer_run(folder, [1, 1], 12, resume=True) == pinned(release, "trainer_rows.json")["rows"]


@pytest.mark.model
def test_a_released_trainer_checkpoint_on_chats_goes_on_with_the_released_rows(tmp_path):
    pytest.importorskip("accelerate")
    folder = shutil.copytree(THIRD / "trainer_on_chats", tmp_path / "trainer")
    assert cases.chats_under_trainer(folder, 4, resume=True) == pinned(THIRD, "trainer_chat_rows.json")["rows"]


@pytest.mark.model
def test_a_released_export_is_known_as_one_and_replaced(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(THIRD, tmp_path / "copy"))
    before = load_file("export/model.safetensors")
    assert command("export", "run_with_lora", "export")[::2] == (0, "")
    torch.testing.assert_close(load_file("export/model.safetensors"), before)


@pytest.mark.model
@in_each_release
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_released_pickle_is_still_fused_exact_and_reversible(release, name):
    ids = numbered(3, 8)
    folder = release / f"transformers-{transformers.__version__}"
    if not folder.exists():
        pytest.skip("a pickle holds transformers' own classes, and none was made with this version")
    stock = torch.load(folder / "stock.pt", weights_only=False)[name]
    expected = stock(ids, labels=ids)
    model = torch.load(folder / "fused.pt", weights_only=False)[name]
    actual = model(ids, labels=ids)
    (actual.loss + expected.loss).backward()
    assert actual.logits is None and error(actual.loss, expected.loss) < 1e-5
    assert error(gradients(model), gradients(stock)) < 2e-5
    assert repr(unfuse(model)) == repr(stock) and not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model(ids).logits, expected.logits)


@in_each_release
def test_a_released_loss_module_keeps_its_options(release):
    hidden, weight, targets = torch.randn(4, 3), torch.randn(5, 3), torch.arange(4)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, targets, ignore_index=0, reduction="sum")
    module = torch.load(release / "loss_module.pt", weights_only=False)
    assert error(module(hidden, weight, targets), expected) < 1e-5


def breaks(released, now):
    """The parameters through which a call that fits `released` could fail, or mean something else, under `now`."""
    broken = []
    for at, (name, kind, default) in enumerate(released):
        candidates = now[at : at + 1] if kind == "POSITIONAL_OR_KEYWORD" else now
        if kind.startswith("VAR_"):
            kept = any(other[1] == kind for other in now)
        else:
            kept = any(other[0] == name and other[1] == kind and default in (None, other[2]) for other in candidates)
        if not kept:
            broken.append(name)
    known = {name for name, _, _ in released}
    required = [name for name, kind, default in now if default is None and not kind.startswith("VAR_")]
    return broken + [name for name in required if name not in known]


@pytest.mark.parametrize(("release", "name"), list(distinct("signatures.json")))
def test_released_calls_still_fit(release, name):
    if "accelerate" in name:
        pytest.importorskip("accelerate")
    announced = ["graphs"] if (release, name) == (THIRD, "fastfeed:fuse") else []  # a default, in CHANGELOG.md
    assert breaks(pinned(release, "signatures.json")[name], cases.signature(name)) == announced


def test_a_moved_changed_or_newly_required_parameter_is_a_break():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert breaks([first, second], [first, second, ["c", "KEYWORD_ONLY", "0"]]) == []
    assert breaks([first, second], [second, first]) == ["a", "b"]
    assert breaks([first, second], [first, ["b", "POSITIONAL_OR_KEYWORD", "2"]]) == ["b"]
    assert breaks([first], [first, ["c", "KEYWORD_ONLY", None]]) == ["c"]


@in_each_release
def test_released_flags_and_members_remain(release):
    for name, words in pinned(release, "flags.json").items():
        assert set(words) <= set(cases.flags()[name])
    feed = FastFeed(numbered(4), 2, device="cpu")
    assert (feed.device.type, feed.batch_size, feed.nbytes, feed.sampler.set_epoch(1)) == ("cpu", 2, 32, None)
    list(watched := watch(feed))
    members = ("data", "compute", "device", "steps", "seconds_a_step", "verdict", "loader_gain", "padding", "findings")
    assert [name for name in members if not hasattr(watched.report, name)] == []

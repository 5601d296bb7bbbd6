"""The loss does only the work that counts: it leaves a large head where it lies, and skips ignored rows."""

import copy
import functools

import pytest
import torch

from fastfeed import FastFeed, as_columns, fuse, hints, masked
from fastfeed.loss import chunks, folded, plan
from tests.support import census, toys
from tests.support.loss_checks import TOLERANCE, check, differentiate, fused, gpt2s_head, problem
from tests.support.oracles import IGNORE, bert_tokenizer, error, no_waits, tiny_gpt2

IDS = torch.randint(5, 15, (12, 40), generator=torch.Generator().manual_seed(0))
PROMPTED = {"input_ids": IDS, "loss_mask": torch.arange(40).expand(12, 40) >= 20 + torch.arange(12)[:, None]}
RAGGED = [row[: 3 + at].tolist() for at, row in enumerate(IDS)]


@pytest.fixture
def large_heads(monkeypatch):
    monkeypatch.setattr(plan, "SMALL_HEAD", 0)


@pytest.fixture
def multiplied(monkeypatch):
    """The rows that each call multiplies."""
    sizes, run = [], chunks.run
    monkeypatch.setattr(chunks, "run", lambda *args: sizes.append(args[2]) or run(*args))
    return sizes


@pytest.mark.parametrize(
    ("dtype", "vocab", "chunk"),  # with no chunks, dW is made in backward
    [
        (torch.float32, 5, None),
        (torch.float32, 128, 4),
        (torch.float16, 5, 4),
        (torch.float16, 150, None),
        (torch.bfloat16, 128, None),
        (torch.bfloat16, 150, None),
        (torch.bfloat16, 150, 4),
    ],
)
@pytest.mark.slow_when_simulated
def test_a_head_that_is_not_copied_matches_float64(device, large_heads, dtype, vocab, chunk):
    inputs = problem(9, vocab, 160, dtype) | {"bias": torch.randn(vocab).to(dtype)}
    inputs["weight"] /= 4
    budget = chunk and chunk * plan.round_up(vocab, 64) * dtype.itemsize
    check(functools.partial(fused, memory_budget=budget), inputs, device, TOLERANCE[dtype])


def test_logits_far_from_zero_keep_their_bits_without_a_copy(device, large_heads, monkeypatch):
    monkeypatch.setattr(folded, "OLDEST_GPU", (99, 0))
    inputs = problem(9, 150, 64)
    inputs = inputs | {"hidden": (inputs["hidden"] + 1).bfloat16(), "weight": (inputs["weight"] / 2 - 1.5).bfloat16()}
    assert (inputs["hidden"] @ inputs["weight"].T).mean() < -80
    check(fused, inputs, device, 2.5e-2)


@pytest.mark.pretrained
def test_real_gpt2_with_bf16_weights_stays_under_one_percent(hardware):
    inputs = {name: t.bfloat16() if t.ndim > 1 else t for name, t in gpt2s_head().items()}
    exact = differentiate(fused, {name: t.double() if t.ndim > 1 else t for name, t in inputs.items()}, "cpu")
    errors = [error(*pair) for pair in zip(differentiate(fused, inputs, hardware)[1:], exact[1:], strict=True)]
    print(f"gradient errors with bf16 weights: {errors[0]:.2%}, {errors[1]:.2%}")
    assert max(errors) < 0.01


def sparse(counted=9):
    inputs = problem(64) | {"bias": torch.randn(77)}
    inputs["targets"] = inputs["targets"].abs().clamp(max=76).masked_fill(torch.randperm(64) >= counted, IGNORE)
    return inputs


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("counted", "bound", "rows"), [(9, 9, 16), (16, 16, 16), (9, 40, 48), (9, 99, 64), (0, 0, 16)])
def test_work_follows_the_bound(device, backend, multiplied, reduction, counted, bound, rows):
    function = functools.partial(fused, max_targets=bound, backend=backend)
    reduction = reduction if counted else "none"
    check(function, sparse(counted), device, after=torch.sum, reduction=reduction, token_weights=torch.rand(64))
    assert set(multiplied) == {counted if device.type == "cpu" else rows}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("counted", "bound"), [(1, 0), (10, 9), (40, 16), (64, 63)])
def test_a_bound_that_is_too_low_raises_on_a_cpu_and_is_nan_on_a_gpu(device, backend, reduction, counted, bound):
    inputs = sparse(counted)
    run = functools.partial(differentiate, fused, inputs, device, torch.sum, reduction=reduction, backend=backend)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"{counted} targets are not ignored, and max_targets={bound}"):
            run(max_targets=bound)
        return
    loss, of_hidden, of_weight, _ = (result.cpu() for result in run(max_targets=bound))
    kept = inputs["targets"] != IGNORE
    assert loss.expand(64)[kept].isnan().all() and of_hidden[kept].isnan().all() and of_weight.isnan().all()


FEEDS = {
    "prompts": (PROMPTED, {}),
    "prompts, packed": (PROMPTED, {"pack": True, "seq_len": 96}),
    "prompts, split": (PROMPTED, {"seq_len": 16, "overflow": "split"}),
    "padding": (RAGGED, {"seq_len": 32}),
    "filler": (IDS.flatten(), {"seq_len": 40, "rank": 1, "world_size": 2}),
    "another ignore_index": (RAGGED, {"seq_len": 32, "ignore_index": -1}),
    "dense labels": (as_columns({"input_ids": IDS, "labels": IDS.masked_fill(IDS > 7, IGNORE)}), {}),
    "ragged labels": (as_columns({"input_ids": IDS, "labels": RAGGED}), {}),
}


@pytest.mark.parametrize("residency", ["device", "host"])
@pytest.mark.parametrize("name", FEEDS)
def test_a_feed_knows_each_batchs_count(gpu, name, residency):
    data, options = FEEDS[name]
    ignored = options.get("ignore_index", IGNORE)
    for batch in FastFeed(data, 5, device=gpu, residency=residency, **options):
        with no_waits():
            counts = {key: hints.most_targets(batch[key], ignored) for key in batch if key != "use_cache"}
        targets = batch.get("shift_labels", batch["labels"])
        assert counts.get("shift_labels", counts["labels"]) == (targets != ignored).sum()
        assert (
            0 <= counts["labels"] - (batch["labels"] != ignored).sum() <= len(targets) and counts["input_ids"] is None
        )
    assert hints.most_targets(targets.view(-1), ignored) == hints.most_targets(targets, ignored)
    others = targets.clone(), targets[:1].expand(9, -1), targets.add_(0)
    assert [hints.most_targets(other, ignored) for other in others] == [None] * 3


def test_a_feed_on_disk_knows_its_counts_too(gpu, tmp_path):
    IDS.numpy().astype("u2").tofile(tmp_path / "ids.bin")
    for batch in FastFeed(
        tmp_path / "ids.bin", 5, seq_len=16, eos_id=7, token_dtype="uint16", device=gpu, residency="host"
    ):
        assert hints.most_targets(batch["shift_labels"], IGNORE) == (batch["shift_labels"] != IGNORE).sum()
        assert hints.most_targets(batch["shift_labels"], 0) is None


@pytest.mark.parametrize("data", [IDS, RAGGED], ids=["dense", "ragged"])
def test_a_masked_feed_knows_a_bound(gpu, data):
    feed = FastFeed(masked(data, bert_tokenizer()), 5, device=gpu)
    for batch in [*feed, *feed]:
        bound, count = hints.most_targets(batch["labels"], IGNORE), (batch["labels"] != IGNORE).sum()
        assert bound == count if data is IDS else count <= bound < batch["labels"].numel() / 2


@pytest.mark.model
@pytest.mark.parametrize("case", ["prompts", "labels alone", "masked", "seq2seq", "more targets"])
@pytest.mark.slow_when_simulated
def test_a_fused_model_skips_ignored_rows_with_no_sync(gpu, multiplied, case):
    name = {"masked": "BertForMaskedLM", "seq2seq": "T5ForConditionalGeneration"}.get(case)
    original = toys.toy(name) if name else tiny_gpt2(n_positions=40)
    data = {"masked": masked(IDS, bert_tokenizer()), "seq2seq": FEEDS["dense labels"][0]}.get(case, PROMPTED)
    model, batch = fuse(copy.deepcopy(original)).to(gpu), next(iter(FastFeed(data, 4, device=gpu)))
    if case == "labels alone":
        del batch["shift_labels"]
    if case == "more targets":
        batch["labels"].copy_(batch["input_ids"])
        batch["shift_labels"][:, :-1] = batch["input_ids"][:, 1:]
    with no_waits():
        actual = census.step(model, batch)
    expected = census.step(original, {name: value.cpu() for name, value in batch.items() if name != "shift_labels"})
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < 2e-5
    assert multiplied[0] == 160 if case == "more targets" else multiplied[0] <= 80


@pytest.mark.slow
@pytest.mark.model
def test_a_compiled_model_follows_each_batchs_hint_without_compiling_again(multiplied, monkeypatch):
    """The CPU is kept from looking at the targets, as a GPU is."""
    from torch._dynamo.testing import CompileCounterWithBackend

    monkeypatch.setattr("fastfeed.loss.targets.can_look", lambda *_: False)
    torch.compiler.reset()
    original, counter = tiny_gpt2(n_positions=40, n_layer=1), CompileCounterWithBackend("inductor")
    model = torch.compile(fuse(copy.deepcopy(original)), fullgraph=True, backend=counter)
    for batch in FastFeed(PROMPTED, 4, shuffle=False, device="cpu"):
        with torch.profiler.profile(record_shapes=True) as profile:
            actual = census.step(model, batch)
        assert max(error(*pair) for pair in zip(actual, census.step(original, batch), strict=True)) < 2e-5
        with_head = [e.input_shapes[0] for e in profile.events() if e.name == "aten::mm" and 128 in e.input_shapes[0]]
        assert multiplied[-1] == (batch["shift_labels"] != IGNORE).sum()
        assert with_head == [[multiplied[-1], 128], [128, multiplied[-1]]]
    assert counter.frame_count == 1 and len(set(multiplied)) == 3

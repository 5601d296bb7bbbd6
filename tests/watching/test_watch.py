import contextlib
import functools
import inspect
import itertools
import time
import warnings

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from fastfeed import AdamW, FastFeed, cross_entropy, fuse, watch
from fastfeed.watching import calls
from tests.support import toys
from tests.support.flash_package import with_flash
from tests.support.oracles import no_warnings, numbered, tiny_gpt2, weights
from tests.support.processes import ROOT

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*lr_scheduler")]

ROWS = numbered(4000, 16) % 90 + 1
ROWS[:, 4:] = 0


def codes(watched):
    return {finding.code for finding in watched.report.findings} - {"model_device"}


def faulty_loop(wrap):
    """A typical first GPT-2 loop. Each epoch is cut short, since only its first steps are watched."""
    torch.manual_seed(0)
    model, inputs, labels, batch_size, epochs = tiny_gpt2(resid_pdrop=0.1), ROWS, ROWS.roll(-1, 1), 8, 2
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = get_linear_schedule_with_warmup(optimizer, 2, batch_size * epochs)
    for _ in range(epochs):
        scaler, order, total = torch.amp.GradScaler("cpu"), torch.randperm(len(inputs)), 0
        x, y = inputs[order], labels[order]
        for start in wrap(range(0, len(x), batch_size)):
            loss = model(x[start : start + batch_size], labels=y[start : start + batch_size]).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.step()  # again
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
            if start == 6 * batch_size:
                break
    return weights(model)


def line_of(function, comment):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if comment in line)}:"


def hooks():
    module, optimizer = torch.nn.modules.module, inspect.getmodule(torch.optim.Optimizer)
    tables = [
        table
        for owner in (module, optimizer)
        for name, table in vars(owner).items()
        if name.startswith("_global_") and isinstance(table, dict)
    ]
    patched = (
        torch.nn.functional.cross_entropy,
        torch.optim.lr_scheduler.LRScheduler.step,
        torch.amp.GradScaler.scale,
        warnings.showwarning,
    )
    return [len(table) for table in tables], patched


def test_each_fault_of_a_first_loop_is_named_and_nothing_changes(capsys):
    plain, before, watches = faulty_loop(iter), hooks(), []
    assert torch.equal(plain, faulty_loop(lambda batches: watches.append(watch(batches, 6, epochs=2)) or watches[-1]))
    assert hooks() == before
    first, second = watches
    assert codes(first) == {"double_shift", "double_step", "zero_rate", "padding", "wide_corpus"}
    assert codes(second) == codes(first) | {"new_scaler"}
    assert first.report.verdict == "compute-bound" and first.report.padding == pytest.approx(11 / 16)
    text = capsys.readouterr().err
    assert line_of(faulty_loop, "# again") in text and "at batch 16 of 1,000" in text


def sound_loop(batches, device="cpu", each=lambda loss: None):
    model = fuse(tiny_gpt2()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, 8)
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        each(loss)


def packed(device="cpu"):
    return FastFeed(ROWS[:64], 2, pad_id=0, pack=True, device=device)


def test_the_corrected_loop_has_no_fault(device):
    sound_loop(watched := watch(packed(device), 6), device)
    assert codes(watched) == set() and watched.report.padding == 0 and len(watched) == 8
    assert watched.state_dict()["position"] == 16  # the loader's own methods come through
    report = watched.report
    assert report.data + report.compute + report.device == pytest.approx(1)


@pytest.fixture
def slow_loader(monkeypatch):
    """On a clock of its own: the loader takes 3 seconds a batch, and `each` takes one."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def batches(device):
        for batch in packed(device):
            now[0] += 3
            yield batch

    return batches, lambda loss: now.__setitem__(0, now[0] + 1)


def test_a_loop_slowed_only_by_its_loader_is_input_bound(slow_loader):
    sound_loop(watched := watch(slow_loader[0]("cpu")), each=slow_loader[1])
    assert (watched.report.verdict, watched.report.loader_gain, codes(watched)) == ("input-bound", 4, set())


@pytest.fixture
def clocked(monkeypatch):
    """A simulated GPU on a clock of its own. `work` spends the host's seconds on queueing the GPU's."""
    from tests.gpusim.cuda import Card

    class Clocked(Card):
        now = 0.0

        def work(self, host, gpu=0):
            self.busy_until = max(self.busy_until, self.now) + gpu
            self.now += host

        def wait(self, *args, **kwargs):
            self.now = max(self.now, self.busy_until)
            super().wait(*args, **kwargs)

    with Clocked() as card:
        monkeypatch.setattr(time, "perf_counter", lambda: card.now)
        yield card


@pytest.mark.kernels
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("loader", "step", "data"), [(0, 9, 0), (6, 9, 0), (9, 1, 8 / 9)])
def test_a_loader_is_blamed_only_for_the_time_that_it_leaves_the_gpu_idle(clocked, non_blocking, loader, step, data):
    def batches():
        while True:
            clocked.work(loader)
            yield torch.ones(2, pin_memory=True).to("cuda", non_blocking=non_blocking)

    model = torch.nn.Linear(2, 2).to("cuda")
    for batch in itertools.islice(watched := watch(batches(), 50), 51):
        model(batch)
        clocked.work(0, gpu=step)
    assert watched.report.data == pytest.approx(data, abs=0.01)


@pytest.mark.kernels
@pytest.mark.parametrize(("gpu_seconds", "device"), [(1, 0), (10, 0.6)])
def test_a_synchronization_after_backward_takes_the_time_that_the_gpu_is_behind(clocked, gpu_seconds, device):
    model = torch.nn.Linear(2, 2).to("cuda")
    for batch in (watched := watch([torch.ones(2).to("cuda")] * 6)):
        loss = model(batch).sum()
        clocked.work(4, gpu=gpu_seconds)
        loss.backward()
        loss.item()
    assert (watched.report.device, watched.report.seconds_a_step) == pytest.approx((device, max(gpu_seconds, 4)))
    assert not model.weight._post_accumulate_grad_hooks


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_seconds", "graphs", "suggests"), [(1, False, True), (30, False, False), (1, True, False)]
)
def test_graphs_are_suggested_if_the_gpu_waits_for_the_host(clocked, gpu_seconds, graphs, suggests):
    from tests.support import graph_runs

    with no_warnings():
        model = fuse(graph_runs.llama().to("cuda"), graphs=graphs)
        for batch in (watched := watch(itertools.islice(graph_runs.packed("cuda", 8), 5))):
            model(**batch).loss.backward()
            clocked.work(10, gpu=gpu_seconds)
        assert graph_runs.replays(model) == 3 * graphs
    assert ("fuse(model)" in str(watched.report)) == suggests and watched.report.findings == []


def test_each_line_that_synchronizes_is_named(gpu, monkeypatch):
    monkeypatch.setattr(calls, "LIBRARY_FOLDERS", (*calls.LIBRARY_FOLDERS, str(ROOT / "tests/gpusim")))

    def step(number):
        loss = model(torch.ones(2, device=gpu)).sum().detach()
        loss.item()  # a read
        torch.ones(2).to(gpu)  # an upload
        torch.masked_select(loss, loss > 0)  # inside an op
        if number == 0:
            float(loss)  # once
        torch.ones(2).tolist(), loss.to(torch.float64), torch.ones(2, pin_memory=True).to(gpu, non_blocking=True)
        warnings.warn("the user's own", stacklevel=1)

    model, before = torch.nn.Linear(2, 2).to(gpu), hooks()
    with pytest.warns(UserWarning, match="the user's own"):
        for number in (watched := watch(range(3))):
            step(number)
    expected = {line_of(step, each): "host_wait" for each in ("# a read", "# an upload", "# inside an op")}
    expected[line_of(step, "# once")] = "rare_host_wait"
    assert {text.partition(" this line")[0]: code for code, text in watched.report.findings} == expected
    assert torch.cuda.get_sync_debug_mode() == 0 and hooks() == before


def test_a_model_or_batch_on_the_wrong_device_is_named(gpu):
    sound_loop(watched := watch(packed(), 2))
    assert "model_device" in {finding.code for finding in watched.report.findings}
    before = hooks()
    with pytest.raises(RuntimeError, match="device"):
        sound_loop(watched := watch(packed()), gpu)
    assert "batch_device" in codes(watched) and hooks() == before


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 50), True),
        (lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 1000), False),
        (lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 1000), False),
        (lambda o: torch.optim.lr_scheduler.StepLR(o, 9), False),
        (lambda o: get_linear_schedule_with_warmup(o, 100, 48), True),
        (lambda o: get_linear_schedule_with_warmup(o, 100, 1000), False),
    ],
)
def test_only_a_schedule_that_ends_early_is_named(make, named):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    schedule = make(optimizer)
    for _ in (watched := watch(range(1000), 10)):
        optimizer.step()
        schedule.step()
    assert codes(watched) == ({"zero_rate"} if named else set())


@pytest.mark.parametrize(
    ("kind", "dtype", "is_found"),
    [
        (torch.optim.AdamW, torch.bfloat16, True),
        (torch.optim.SGD, torch.float16, True),
        (torch.optim.AdamW, torch.float32, False),
        (AdamW, torch.bfloat16, False),
    ],
)
def test_torchs_optimizers_on_16_bit_weights_are_named(kind, dtype, is_found):
    model = torch.nn.Linear(4, 2, dtype=dtype)
    optimizer = kind(model.parameters())
    for batch in (watched := watch(torch.randn(3, 3, 4, dtype=dtype))):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert codes(watched) == ({"lost_updates"} if is_found else set())


def test_hooks_go_however_the_loop_ends():
    before = hooks()
    with contextlib.suppress(ZeroDivisionError):
        for number in watch(range(9)):
            1 / number
    assert list(watch([])) == [] and list(watch(iter(range(9)), 3)) == list(range(9))
    assert len(list(zip(watch(range(9), 3), watch(range(9), 5), strict=True))) == 9
    assert hooks() == before


def watched_codes(batches, step):
    for batch in (watched := watch(batches, 3)):
        step(batch)
    return {finding.code: finding.text for finding in watched.report.findings}


@pytest.mark.parametrize(
    ("name", "change", "cure"),
    [
        ("LlamaForCausalLM", {}, None),
        ("LlamaForCausalLM", {"position_ids": None}, "model(**batch)"),
        ("LlamaForCausalLM", {"use_cache": None}, "use_cache=False"),
        ("LlamaForCausalLM", {"attention_mask": torch.ones(2, 16)}, "Leave the mask out"),
        ("flash", {}, "fuse(model)"),
        ("MambaForCausalLM", {}, "pack=False"),
    ],
)
def test_a_leak_between_packed_documents_is_named_with_its_cure(name, change, cure, monkeypatch):
    model = with_flash(toys.toy("LlamaForCausalLM"), monkeypatch) if name == "flash" else toys.toy(name)
    text = watched_codes(packed(), lambda batch: model(**batch | change)).get("packed_leak")
    assert (text is None) if cure is None else (cure in text)
    assert model.training


def test_a_leak_is_found_in_batches_that_were_packed_elsewhere_and_not_in_padded_ones():
    model, positions = toys.toy("BloomForCausalLM"), (torch.arange(16) % 8).expand(2, 16)
    for mask, found in ((None, True), ((torch.arange(16) < 8).expand(2, 16), False)):
        arguments = {"position_ids": positions, "attention_mask": mask}
        assert ("packed_leak" in watched_codes([ROWS[:2]] * 3, functools.partial(model, **arguments))) == found


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_copy_with_a_cache_leaks_only_in_a_model_that_is_not_fused(is_fused):
    model = fuse(tiny_gpt2()) if is_fused else tiny_gpt2()
    found = watched_codes(packed(), lambda batch: model(**{k: v.clone() for k, v in batch.items() if k != "use_cache"}))
    assert "packed_leak" not in found if is_fused else "use_cache=False" in found["packed_leak"]


class Nano(torch.nn.Module):
    def __init__(self, loss=None):
        super().__init__()
        self.embedding, self.loss = torch.nn.Embedding(100, 100), loss

    def forward(self, idx, targets=None):
        logits = self.embedding(idx)
        return logits if targets is None else self.loss(logits, targets)


def _plain(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


STEPS = {
    "labels": (lambda batch: Nano(_plain)(batch["input_ids"], batch["labels"]), True),
    "labels, outside": (lambda batch: _plain(Nano()(idx=batch["input_ids"]), batch["labels"]), True),
    "labels, a head": (lambda b: _plain(torch.nn.Linear(100, 100)(Nano()(b["input_ids"])), b["labels"]), True),
    "labels, our loss": (lambda batch: cross_entropy(Nano()(batch["input_ids"]), batch["labels"]), True),
    "labels, another loss": (lambda batch: Nano(lambda *_: 0)(batch["input_ids"], targets=batch["labels"]), True),
    "fused, not shifting": (lambda batch: fuse(toys.toy("BartForCausalLM"))(**batch), False),
    "shift_labels": (lambda batch: Nano(_plain)(batch["input_ids"], batch["shift_labels"]), False),
    "shifted inside": (lambda b: Nano(lambda x, y: _plain(x[:, :-1], y[:, 1:]))(b["input_ids"], b["labels"]), False),
    "transformers": (lambda batch: tiny_gpt2()(batch["input_ids"], labels=batch["labels"]), False),
}


@pytest.mark.parametrize("name", STEPS)
def test_unshifted_targets_are_named_in_a_model_that_does_not_shift(name):
    step, found = STEPS[name]
    assert ("unshifted" in watched_codes(FastFeed(numbered(8, 8), 2, device="cpu"), step)) == found

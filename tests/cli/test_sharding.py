"""`fastfeed train --shard` gives the replicated run's weights. The ranks are real processes, on gloo and loopback."""

import io
import os
import pickle
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

from bench import models
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run import shards
from fastfeed.cli.settings import Settings
from fastfeed.cli.train.memory import GB, Machine, ModelSizes
from fastfeed.cli.train.model import load_model
from fastfeed.cli.train.plan import Planner
from fastfeed.optim.with_torch import joined
from tests.support import forked_ranks, runs, shard_ranks, toys
from tests.support.forked_ranks import on_ranks
from tests.support.oracles import error, tiny_llama
from tests.support.runs import checkpoint, refusal, settings_of

pytestmark = [pytest.mark.model, pytest.mark.skipif(sys.platform != "linux", reason="forks")]

no_plot_or_sample = runs.no_plot_or_sample
TOKENS = {"vocab_size": 257, "eos_token_id": 256, "bos_token_id": 256}


@pytest.fixture
def words(tmp_path, tokenizer, monkeypatch):
    """The words of a command, on documents of many lengths. Its warm-up makes the rate independent of --steps."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.save([list(range(40 + number % 5, 47 + number % 9)) for number in range(150)], tmp_path / "data.pt")
    tiny_llama(**TOKENS, tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    usual = "--model", tmp_path / "model", "--seq-len", 16, "--warmup", 10, "--lr", 0.02, "--device", "cpu"
    return lambda out, *options: ("train", tmp_path / "data.pt", *usual, "--out", tmp_path / out, *options)


def succeed(results):
    assert all(status == 0 for job in results for status, _ in job), results


def last_state(folder):
    """Reads the checkpoint with torch's own tools. Returns the weights, with their low bits, and the moments."""
    saved = checkpoint(folder)
    model, optimizer = saved["model"], saved["optimizer"]["state"]
    if (folder / "checkpoint.shards").exists():
        dcp_to_torch_save(folder / "checkpoint.shards", folder.parent / "whole.pt")
        whole = torch.load(folder.parent / "whole.pt")
        model, optimizer = {name: whole["model"][name] for name in model}, whole["optimizer"]
    states = [optimizer[at] for at in sorted(optimizer, key=int)]
    weights = sorted(model.values(), key=lambda weight: weight.ndim <= 1)  # as the optimizer has them
    if "rest" in states[0]:
        weights = [joined(weight, state.get("rest")) for weight, state in zip(weights, states, strict=True)]
    return [torch.cat([each.flatten() for each in part]) for part in (weights, [each["exp_avg"] for each in states])]


def assert_same_run(folder, expected, tolerance=1e-4):
    for ours, theirs in zip(last_state(folder), last_state(expected), strict=True):
        assert error(ours, theirs) < tolerance
    name = "adapter_model.safetensors" if settings_of(folder)["lora"] else "model.safetensors"
    torch.testing.assert_close(load_file(folder / name), load_file(expected / name), atol=10 * tolerance, rtol=0)


@pytest.mark.slow
def test_shards_give_one_process_s_weights_on_any_ranks_and_open_anywhere(words, command, tmp_path, monkeypatch):
    def steps(count, rows):
        return "--steps", count, "--batch-size", rows, "--accumulate", 2

    succeed([[command(*words("alone", *steps(8, 6)))[::2], command(*words("run", *steps(2, 6)))[::2]]])
    succeed([[command(*words("adapters alone", *steps(4, 6), "--lora", 3))[::2]]])
    jobs = (
        (2, *words("run", *steps(4, 3), "--resume", "--shard")),
        (3, *words("run", *steps(6, 2), "--resume", "--checkpointing")),
        (2, *words("adapters", *steps(2, 3), "--lora", 3, "--shard")),
        (2, *words("adapters", *steps(4, 3), "--resume", "--lora", 3)),
    )
    succeed(on_ranks(tmp_path, *((size, shard_ranks.never_whole, *rest) for size, *rest in jobs)))
    assert_same_run(tmp_path / "adapters", tmp_path / "adapters alone")

    run = shutil.copytree(tmp_path / "run", tmp_path / "sharded")
    assert len(list(run.glob("checkpoint.shards/*.distcp"))) == 3 and settings_of(run)["shard"]
    assert type(AutoModelForCausalLM.from_pretrained(run)).__name__ == "LlamaForCausalLM"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for use in ("chat", run, "--max-tokens", 2), ("eval", tmp_path / "data.pt", "--model", run):
        assert command(*use, "--device", "cpu")[0] == 0
    assert command("export", run, tmp_path / "export")[0] == 0

    assert command(*words("run", *steps(8, 6), "--resume"))[0] == 0
    assert not (tmp_path / "run/checkpoint.shards").exists()
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.slow
def test_shards_in_bf16_lose_no_update(words, command, tmp_path):
    """At this rate, a step is far smaller than a bf16 weight's last bit. The oracle trains in fp32."""
    tiny_llama(**TOKENS).bfloat16().save_pretrained(tmp_path / "model")
    slowly = "--lr", 1e-4, "--accumulate", 2, "--batch-size", 2
    jobs = [
        words("sharded", *slowly, "--steps", 2, "--shard"),
        words("sharded", *slowly, "--steps", 4, "--resume"),
        words("replicated", *slowly, "--steps", 4),
    ]
    succeed(on_ranks(tmp_path, *((2, shard_ranks.with_a_norm_in_fp32, *job) for job in jobs), precision="bfloat16"))
    for out, options in {"start": ("--lr", 0), "fp32": ()}.items():
        assert command(*words(out, *slowly, "--steps", 4, "--batch-size", 4, *options))[0] == 0
    start, fp32, replicated, sharded = (
        last_state(tmp_path / out)[0] for out in ("start", "fp32", "replicated", "sharded")
    )
    assert error(sharded - start, fp32 - start) < 0.1 and error(sharded - start, replicated - start) < 0.02
    for name, weight in load_file(tmp_path / "sharded/model.safetensors").items():
        assert weight.dtype == (torch.float32 if "input_layernorm" in name else torch.bfloat16)

    assert command(*words("sharded", "--resume", "--shard", "--steps", 5, "--lr", 0))[0] == 0  # now in fp32
    assert torch.equal(last_state(tmp_path / "sharded")[0], sharded)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_fp32_shards_without_checkpointing_leave_autocast_no_weight_to_copy(words, tmp_path, precision):
    options = "--steps", 4, "--lr", 1e-3, "--batch-size", 2, "--accumulate", 2, "--no-checkpointing"
    jobs = (
        (2, shard_ranks.with_no_copy_of_a_block, *words("sharded", *options, "--shard")),
        (2, forked_ranks.command, *words("replicated", *options)),
    )
    succeed(on_ranks(tmp_path, *jobs, precision=precision))
    (_, sharded), (_, replicated) = (last_state(tmp_path / out) for out in ("sharded", "replicated"))
    assert error(sharded, replicated) < 0.02  # the averages of the gradients
    assert {weight.dtype for weight in load_file(tmp_path / "sharded/model.safetensors").values()} == {torch.float32}


@pytest.mark.slow
def test_a_sharded_run_survives_kills_and_a_full_disk(words, command, tmp_path):
    """One kill leaves the shards written but not committed. Another leaves the old shards deleted."""
    options = "--steps", 5, "--eval-every", 1, "--patience", 0
    sharded = words("run", *options, "--batch-size", 2, "--shard", "--resume")
    kills = [(2, shard_ranks.killed_at_rename, 2, to, *sharded) for to in (".metadata", "run/checkpoint.pt")]
    *killed, full, finished = on_ranks(
        tmp_path, *kills, (2, shard_ranks.with_a_full_disk_on_rank_one, *sharded), (2, forked_ranks.command, *sharded)
    )
    assert killed == [None] * len(kills)
    assert [(status, "make room, then pass --resume" in err) for status, err in full] == [(1, True)] * 2
    succeed([finished, [command(*words("alone", *options, "--batch-size", 4))[::2]]])
    assert not list((tmp_path / "run").glob(".*"))
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.slow
def test_merged_weights_and_gradients_added_in_the_matmul_stay_right_under_fsdp2_and_ddp(tmp_path):
    assert on_ranks(tmp_path, (2, shard_ranks.fused_layers_accumulate)) == [[None, None]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Gemma4ForCausalLM", ()),
        ("Gemma3ForConditionalGeneration", ()),
        ("Qwen3MoeForCausalLM", ("--lora", 2)),
        ("BartForCausalLM", ()),  # it refuses the packed row that is tried
    ],
)
def test_other_families_train_on_one_sharded_rank_as_without(words, command, tmp_path, name, options):
    toys.toy(name).save_pretrained(tmp_path / "model")
    sharded, plain = (command(*words(out, out, "--steps", 2, *options))[::2] for out in ("--shard", "--no-shard"))
    assert sharded == plain and plain[0] == 0  # with the same notes
    assert_same_run(tmp_path / "--shard", tmp_path / "--no-shard")


def test_a_model_whose_own_loss_ignores_the_feed_is_sharded_unfused(words, command, tmp_path, monkeypatch):
    monkeypatch.setattr("fastfeed.cli.train.model._loss_follows_the_feed", lambda model: False)
    assert all("unfused, since" in command(*words(out, out, "--steps", 2))[1] for out in ("--shard", "--no-shard"))
    assert_same_run(tmp_path / "--shard", tmp_path / "--no-shard")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.bfloat16, ()), (torch.float32, ()), (torch.bfloat16, ("--lora", 4))]
)
def test_one_nccl_rank_trains_and_resumes_as_the_unsharded_model(words, command, tmp_path, dtype, options):
    tiny_llama(**TOKENS, hidden_size=128, intermediate_size=256, initializer_range=0.05).to(dtype).save_pretrained(
        tmp_path / "model"
    )
    usual = "--device", "cuda", "--batch-size", 4, "--accumulate", 2, "--lr", 1e-4, *options
    for out, *more in (
        ("start", "--steps", 1, "--lr", 0),
        ("plain", "--steps", 6),
        ("run", "--steps", 2),
        ("run", "--steps", 4, "--resume", "--shard"),
        ("run", "--steps", 6, "--resume", "--shard", "--checkpointing"),
    ):
        status, _, err = command(*words(out, *usual, *more))
        assert status == 0, err
    start, plain, sharded = (last_state(tmp_path / out)[0] for out in ("start", "plain", "run"))
    assert error(sharded - start, plain - start) < 0.1


def test_damaged_shards_are_refused_and_their_metadata_runs_no_code(words, command, tmp_path):
    assert command(*words("run", "--shard", "--steps", 1))[0] == 0
    folder = tmp_path / "run/checkpoint.shards"
    (folder / ".metadata").write_bytes(pickle.dumps(os.getcwd))
    assert "checkpoint.shards is damaged (its files fail" in refusal(command(*words("run", "--resume")))
    saved = checkpoint(tmp_path / "run") | {"shards_checksum": shards.checksum(folder, Ranks())}
    torch.save(saved, tmp_path / "run/checkpoint.pt")
    assert "its metadata names posix.getcwd" in refusal(command(*words("run", "--resume")))


def test_a_model_that_is_to_be_sharded_is_loaded_on_the_host(tiny_model, gpu):
    model = load_model(Settings(model=str(tiny_model), shard=True), gpu)
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}


@pytest.mark.parametrize("flag", ["--4bit", "--fp8", "--compile"])
def test_what_cannot_be_sharded_is_refused(words, command, flag):
    assert f"--shard does not work with {flag}" in refusal(command(*words("run", "--shard", "--lora", 2, flag)))


@pytest.fixture(scope="module")
def llama_8b():
    return ModelSizes(models.config(models.LLAMA_8B))


def planned(sizes, gigabytes, ranks, **settings):
    planner = Planner(sizes, Machine(torch.device("cuda"), torch.bfloat16, gigabytes * GB, ranks), stated=())
    return planner, planner.choose(Settings(16, 512, **{"bf16_weights": "lora" not in settings} | settings))


def test_a_full_fine_tune_of_llama_8b_is_planned_onto_four_gpus_of_48_gb(llama_8b):
    planner, plan = planned(llama_8b, 48, 4)
    need = planner.need(plan)
    assert planner.room(plan) >= 0 and "16 --accumulate 1 --checkpointing --shard" in planner.describe(plan)
    assert (need.gradients, need.optimizer) == (8_030_261_248 * 2 // 4, 8_030_261_248 * 10 // 4)


def test_the_plan_shards_only_what_would_not_fit_and_can_be_sharded(llama_8b):
    assert not planned(llama_8b, 200, 4)[1].shard and not planned(llama_8b, 48, 1)[1].shard
    assert not planned(llama_8b, 48, 4, lora=16)[1].shard and planned(llama_8b, 14, 4, lora=16)[1].shard
    assert not planned(llama_8b, 4, 4, lora=16, four_bit=True)[1].shard
    assert planned(llama_8b, 200, 4, shard=True, bf16_weights=False)[1].checkpointing
    planner, plan = planned(llama_8b, 48, 4, shard=False)
    assert planner.cannot_fit(plan) and "to make it fit, pass --shard" in planner.shortage(plan)


@pytest.mark.slow
def test_ranks_that_skip_different_layers_average_each_gradient_with_its_own(tmp_path):
    assert on_ranks(tmp_path, (2, shard_ranks.average_with_skipped_layers)) == [[[1, 2, None]] * 2]

"""Several ranks in real processes, on loopback."""

import runpy

import pytest
import torch

from tests.support.oracles import error, tiny_gpt2
from tests.support.processes import ROOT, torchrun
from tests.support.runs import final_weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_train_as_one_process_does(size, tmp_path):
    """Two ranks also check AdamW, streams, SFTTrainer, and resuming under each framework."""
    torchrun(size, "-m", "tests.support.rank_scripts", tmp_path)


def test_ranks_meet_again_after_a_restart():
    out = torchrun(2, "--max-restarts", 1, "-m", "tests.support.restart_script")
    assert out.count("served") == 2


def test_the_command_under_torchrun_gives_the_weights_of_one_process(command, tokenizer, tmp_path):
    tiny_gpt2(vocab_size=257).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    torch.save([list(range(40, 43 + number % 9)) for number in range(45)], tmp_path / "data.pt")
    usual = (
        "train",
        tmp_path / "data.pt",
        "--model",
        tmp_path / "model",
        "--seq-len",
        16,
        "--accumulate",
        2,
        "--epochs",
        2,
    )
    out = torchrun(2, "-m", "fastfeed", *usual, "--batch-size", 2, "--out", tmp_path / "team")
    alone = command(*usual, "--batch-size", 4, "--device", "cpu", "--out", tmp_path / "alone")[1]
    assert out.count("sample:") == 1 and "on 2 ranks" in out
    assert [line for line in out.splitlines() if ": validation" in line] == [
        line for line in alone.splitlines() if ": validation" in line
    ]
    assert error(*(final_weights(tmp_path / name) for name in ("team", "alone"))) < 1e-4


def test_the_torchrun_example_gives_the_same_losses_alone_under_ddp_and_under_fsdp2(capsys):
    script = "examples/with_torchrun.py"
    runpy.run_path(str(ROOT / script))
    outputs = [capsys.readouterr().out, torchrun(2, script), torchrun(2, script, "--fsdp")]
    alone, *others = [[float(word) for word in output.split()[-3::2]] for output in outputs]
    assert alone[1] < alone[0] and others == [pytest.approx(alone, abs=2e-3)] * 2 and "on 2 ranks" in outputs[2]

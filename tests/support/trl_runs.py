"""Small runs of TRL's trainers. The oracle is always TRL's own trainer on a model that was not fused."""

import contextlib
import warnings

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig

from fastfeed.upstream.transformers import use_one_gpu
from tests.support.oracles import IGNORE, error, tiny_llama
from tests.support.trainers import DOCUMENTS, words

ANSWERS = [{"input_ids": ids, "labels": [IGNORE] * (len(ids) // 2) + ids[len(ids) // 2 :]} for ids in DOCUMENTS]
UNTIMED = ("runtime", "second", "flos", "time", "mfu")


def llama(**config):
    torch.manual_seed(0)
    return tiny_llama(**{"hidden_size": 32, "eos_token_id": 100, "pad_token_id": 0, "bos_token_id": None} | config)


def lora():
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")


def tokenizer():
    from tokenizers.pre_tokenizers import WhitespaceSplit

    result = words()
    result.backend_tokenizer.pre_tokenizer = WhitespaceSplit()
    return result


def text(ids):
    return "".join(f" w{each}" for each in ids)


def dataset(records=ANSWERS):
    datasets.disable_progress_bars()
    return datasets.Dataset.from_list(records)


def config(folder, kind=trl.SFTConfig, **settings):
    """TRL's defaults, gradient checkpointing among them, but in fp32. SGD shows a wrongly scaled loss."""
    quiet = {"disable_tqdm": True, "save_strategy": "no", "report_to": [], "logging_steps": 2, "num_train_epochs": 1}
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "dataloader_pin_memory": False}
    usual = {"use_cpu": True, "bf16": False, "train_sampling_strategy": "sequential"}
    args = kind(str(folder), **quiet | plain | sizes | usual | settings)
    if args.n_gpu > 1:  # as in the simulator. TRL refuses DataParallel
        use_one_gpu(args)
    return args


def build(kind, model, args, train, held_out=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "1")  # or TRL would report the run to the hub
        options = {"processing_class": tokenizer()} | options
        trainer = kind(model, args=args, train_dataset=train, eval_dataset=held_out, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainable(trainer):
    return torch.cat([each.detach().flatten().cpu() for each in trainer.model.parameters() if each.requires_grad])


def run(trainer):
    """Trains, and returns the logs and the change in the weights."""
    start = trainable(trainer)
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    history = trainer.state.log_history
    logs = [{key: value for key, value in log.items() if not any(word in key for word in UNTIMED)} for log in history]
    return logs, trainable(trainer) - start


def assert_same(actual, expected, but=(), tolerance=1e-4):
    for log, stock in zip(actual[0], expected[0], strict=True):
        assert log.keys() == stock.keys()
        is_tie = stock.get("rewards/margins") == 0  # the model is still its reference, so rounding picks the winners
        keys = [key for key in stock if key not in but and not (is_tie and key == "rewards/accuracies")]
        assert {k: log[k] for k in keys} == pytest.approx({k: stock[k] for k in keys}, rel=tolerance, abs=tolerance)
    assert expected[1].norm() > 0 and error(actual[1], expected[1]) < tolerance


@contextlib.contextmanager
def warned():
    """Every UserWarning of the block."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(warning.message) for warning in caught if warning.category is UserWarning]


@contextlib.contextmanager
def fresh_accelerate():
    """It remembers its device and precision for the process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    try:
        yield
    finally:
        AcceleratorState._reset_state(True)

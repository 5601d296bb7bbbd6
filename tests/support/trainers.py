"""Small runs of fastfeed's trainers, and of transformers' own that they are compared with."""

import contextlib
import warnings

import torch
import transformers

from fastfeed import FastFeed
from fastfeed.integrations import trainer as ours
from tests.support import census
from tests.support.oracles import IGNORE, numbered, tiny_gpt2

DOCUMENTS = [[1 + (3 * n + k * k) % 99 for k in range(2 + n * 5 % 11)] for n in range(13)]
RECORDS = [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS]
BERT = {"vocab_size": 101, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
ROWS = numbered(14)
IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}


def gpt2(**config):
    torch.manual_seed(0)
    model = tiny_gpt2(n_layer=1, **config)
    model.loss_type = "ForCausalLM"  # or transformers' Trainer counts each row's first label as a target
    return model


def bert(head):
    torch.manual_seed(0)
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    return head(transformers.BertConfig(**BERT, **quiet))


def words(pad_id=0, **options):
    """A tokenizer of 101 ids, for collators. 100 ends a text, and 99 masks a token."""
    from tokenizers import Tokenizer, models

    core = Tokenizer(models.WordLevel({f"w{n}": n for n in range(101)}, "w98"))
    special = {"pad_token": f"w{pad_id}", "eos_token": "w100", "mask_token": "w99"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def feed(data=DOCUMENTS, batch_size=4, **options):
    return FastFeed(data, batch_size, device="cpu", **options)


def padding():
    return transformers.DataCollatorForSeq2Seq(words())


def build(folder, model, train=None, held_out=None, kind=None, settings=None, **options):
    """fastfeed's Trainer for feeds, and transformers' own for anything else. SGD shows a wrongly scaled loss."""
    feeds = any(isinstance(data, FastFeed) for data in (train, held_out))
    usual = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "report_to": [], "num_train_epochs": 1}
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    args = transformers.Seq2SeqTrainingArguments(str(folder), **usual | plain | (settings or {}))
    kind = kind or (ours.Trainer if feeds else transformers.Trainer)
    trainer = kind(model, args, train_dataset=train, eval_dataset=held_out, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(*arguments, resume=None, **options):
    """The trainer after its run. `seen` has the first token of each row of each batch."""
    trainer = build(*arguments, **options)
    trainer.seen = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, args: trainer.seen.append(args[0][:, 0].tolist()) if module.training else None
    )
    trainer.train(resume)
    return trainer


def mean_over_targets(model, documents, **options):
    """One document at a time, in float64."""
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in documents])
    targets = torch.tensor([token for ids in documents for token in ids[1:]])
    return torch.nn.functional.cross_entropy(logits.double(), targets, ignore_index=IGNORE, **options).item()


@contextlib.contextmanager
def notices():
    """The UserWarnings of the block, other than the frameworks' own."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    texts = [str(warning.message) for warning in caught if warning.category is UserWarning]
    said += [text for text in texts if any(word in text for word in ("feed", "checkpoint's", "a step took"))]


def evaluated(model, folder):
    """On the census's documents, packed."""
    return build(folder, model, None, feed(census.DOCUMENTS, 2, seq_len=16, pack=True)).evaluate()["eval_loss"]

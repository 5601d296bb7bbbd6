"""A user's own Trainer subclass, with a feed."""

import pytest
import torch
import transformers

pytest.importorskip("accelerate")

import fastfeed
from fastfeed import fuse
from fastfeed.integrations.trainer import Trainer
from tests.support.oracles import IGNORE, error, weights
from tests.support.trainers import DOCUMENTS, IN_ORDER, RECORDS, feed, gpt2, mean_over_targets, padding, trained

pytestmark = pytest.mark.model


class Halved(transformers.Trainer):
    """A subclass from elsewhere, which reads the logits."""

    call = {}  # noqa: RUF012
    logits = staticmethod(lambda outputs: outputs.logits)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, **self.call)
        logits = self.logits(outputs)[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.mT, inputs["labels"][:, 1:]) / 2
        return (loss, outputs) if return_outputs else loss


class HalvedOnFeeds(Trainer, Halved):
    pass


def test_a_subclass_takes_feeds_once_fastfeeds_trainer_is_its_first_base(tmp_path):
    reference = trained(tmp_path, gpt2(), RECORDS, kind=Halved, settings=IN_ORDER, data_collator=padding())
    actual = trained(tmp_path, gpt2(), feed(), kind=HalvedOnFeeds, settings=IN_ORDER)
    assert error(weights(actual.model), weights(reference.model)) < 1e-6
    assert actual.evaluate(feed())["eval_loss"] == pytest.approx(mean_over_targets(reference.model, DOCUMENTS) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("logits", [lambda out: out.logits, lambda out: out["logits"], lambda out: out[1]])
def test_reading_the_logits_of_a_fused_model_names_the_cure(logits, tmp_path, monkeypatch):
    monkeypatch.setattr(Halved, "logits", staticmethod(logits))
    with pytest.raises((TypeError, LookupError), match="skip_logits=False"):
        trained(tmp_path, fuse(gpt2()), feed(), kind=HalvedOnFeeds)
    expected = weights(trained(tmp_path, gpt2(), feed(), kind=HalvedOnFeeds).model)
    monkeypatch.setattr(Halved, "call", {"skip_logits": False})
    assert error(weights(trained(tmp_path, fuse(gpt2()), feed(), kind=HalvedOnFeeds).model), expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_subclasss_edit_of_the_labels_takes_effect(method, in_place, tmp_path):
    def editing(self, model, inputs, *args, **kwargs):
        fill = torch.Tensor.masked_fill_ if in_place else torch.Tensor.masked_fill
        inputs["labels"] = fill(inputs["labels"], inputs["labels"] < 30, IGNORE)
        return getattr(super(type(self), self), method)(model, inputs, *args, **kwargs)

    theirs, ours = (type("Editing", (base,), {method: editing}) for base in (transformers.Trainer, Trainer))
    reference = trained(tmp_path, gpt2(), RECORDS, kind=theirs, settings=IN_ORDER, data_collator=padding())
    actual = trained(tmp_path, fuse(gpt2()), feed(), kind=ours, settings=IN_ORDER)
    assert error(weights(actual.model), weights(reference.model)) < 1e-5 and not actual.model._forward_pre_hooks


@pytest.mark.slow
def test_a_subclass_that_reads_the_attention_mask_is_given_a_cure_that_works(tmp_path):
    class Reading(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs, *args, **kwargs) * inputs["attention_mask"].max()

    with pytest.raises(KeyError, match="as_columns"):
        trained(tmp_path, gpt2(), feed(), kind=Reading)
    reference = trained(tmp_path, gpt2(), RECORDS, settings=IN_ORDER, data_collator=padding())
    actual = trained(tmp_path, gpt2(), feed(fastfeed.as_columns(RECORDS)), kind=Reading, settings=IN_ORDER)
    assert error(weights(actual.model), weights(reference.model)) < 1e-6

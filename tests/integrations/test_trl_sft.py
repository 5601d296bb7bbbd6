"""fastfeed's SFTTrainer, held against TRL's on the same rows."""

import dataclasses

import pytest
import torch

pytest.importorskip("trl")

import transformers
import trl
from peft import PromptTuningConfig

from fastfeed import FastFeed, as_columns, fuse, unfuse
from fastfeed.integrations.trl import SFTTrainer
from tests.support import toys
from tests.support import trl_runs as runs
from tests.support.oracles import IGNORE
from tests.support.trainers import DOCUMENTS, feed
from tests.support.trl_runs import ANSWERS, assert_same, build, config, dataset, llama, lora, run, text, warned

OWN_LOSS = "takes TRL's own loss"


def both(folder, model=llama, options=dict, data=feed, **settings):
    """Our run, TRL's, our trainer and its warnings. One batch is evaluated, since `eval_loss` weighs them otherwise."""
    reference = build(trl.SFTTrainer, model(), config(folder, **settings), dataset(), dataset(ANSWERS[:4]), **options())
    expected = run(reference)
    with warned() as said:
        trainer = build(SFTTrainer, model(), config(folder, **settings), data(ANSWERS), data(ANSWERS[:4]), **options())
        actual = run(trainer)
    return actual, expected, trainer, said


@pytest.mark.parametrize(
    ("data", "settings", "options"),
    [
        (feed, {}, dict),
        (dataset, {}, dict),
        (feed, {"gradient_accumulation_steps": 3, "logging_steps": 1}, dict),
        (dataset, {"gradient_accumulation_steps": 3, "loss_type": "dft"}, dict),
        (feed, {"loss_type": "dft"}, dict),
        (feed, {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 3}, lambda: {"peft_config": lora()}),
    ],
    ids=["plain", "dataset", "accumulated", "dataset, accumulated dft", "dft", "lora"],
)
def test_our_loss_gives_trls_logs_and_weights(settings, options, data, tmp_path):
    actual, expected, trainer, said = both(tmp_path, options=options, data=data, **settings)
    assert_same(actual, expected)
    assert {"eval_entropy", "eval_mean_token_accuracy", "eval_num_tokens"} <= actual[0][-1].keys()
    assert said == [] and "one op with lm_head" in repr(trainer.model)


@pytest.mark.slow
def test_in_bf16_a_step_is_trls_and_a_second_trainer_takes_over_the_wrapped_model(tmp_path):
    """At this width, no target's logit is so near the largest other one that bf16 could turn their order."""
    with runs.fresh_accelerate():
        actual, expected, trainer, said = both(
            tmp_path, lambda: llama(hidden_size=48), bf16=True, max_steps=1, logging_steps=1
        )
        assert_same(actual, expected, tolerance=3e-2)
        with warned() as said_later:
            run(build(SFTTrainer, trainer.model, config(tmp_path, bf16=True, max_steps=1), feed()))
    assert said == said_later == [] and unfuse(trainer.model)(torch.tensor([[1, 2]])).logits.shape == (1, 2, 101)


def test_accuracy_is_trls_on_a_model_that_has_learnt_something(tmp_path):
    actual, expected, _, _ = both(tmp_path, num_train_epochs=3, learning_rate=0.3)
    assert_same(actual, expected, tolerance=1e-3)
    assert actual[0][-1]["eval_mean_token_accuracy"] > 0.2


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GraniteForCausalLM", "MixtralForCausalLM"])
@pytest.mark.slow
def test_a_softcap_a_scale_and_a_routers_loss_are_trls(name, tmp_path):
    settings = {"router_aux_loss_coef": 0.5, "gradient_accumulation_steps": 2} if "Mixtral" in name else {}
    actual, expected, _, said = both(tmp_path, lambda: toys.toy(name), **settings)
    assert_same(actual, expected)
    assert said == [] and ("aux_loss" in actual[0][0]) == bool(settings)


def test_a_packed_feed_gives_the_step_of_its_documents(tmp_path):
    args = config(tmp_path, per_device_train_batch_size=13, per_device_eval_batch_size=13, logging_steps=1)
    expected = run(build(trl.SFTTrainer, llama(), args, dataset(), dataset()))
    args = config(tmp_path, packing=True, max_length=32, assistant_only_loss=True, logging_steps=1)
    with warned() as said:
        trainer = build(SFTTrainer, llama(), args, *[feed(ANSWERS, seq_len=32, pack=True) for _ in range(2)])
        assert_same(run(trainer), expected)
    assert said == [] and trainer.args.assistant_only_loss


def test_a_dataset_is_packed_as_trl_packs_it(tmp_path):
    assert_same(*both(tmp_path, data=dataset, packing=True, max_length=16)[:2])


def test_a_dataset_beside_a_feed_is_prepared_by_trl(tmp_path):
    prompts = dataset([{"prompt": text(ids[:1]), "completion": text(ids[1:])} for ids in DOCUMENTS])
    expected = build(trl.SFTTrainer, llama(), config(tmp_path), prompts).evaluate(prompts)
    trainer = build(SFTTrainer, llama(), config(tmp_path), feed(), {"set": prompts, "feed": feed()})
    actual = trainer.evaluate()
    assert actual["eval_set_loss"] == pytest.approx(expected["eval_loss"])
    assert actual["eval_feed_loss"] == pytest.approx(trainer.evaluate(feed(batch_size=13))["eval_loss"])


def test_generation_stops_at_the_end_of_a_turn_if_the_feed_holds_chats(tmp_path):
    tokenizer = runs.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %} w1 {{ turn.content }} w99{% endfor %}"

    def stops(kind, data):
        return build(kind, llama(), config(tmp_path), data, processing_class=tokenizer).model.generation_config

    chat = [{"role": "user", "content": "w2"}, {"role": "assistant", "content": "w3"}]
    expected = stops(trl.SFTTrainer, dataset([{"messages": chat}])).eos_token_id
    assert stops(SFTTrainer, feed([[1, 2, 99, 1, 3, 99]])).eos_token_id == expected == [100, 99]
    assert stops(SFTTrainer, feed([[1, 2, 3]])).eos_token_id == 100
    tokenizer.chat_template = "{{ raise_exception('a system prompt must come first') }}"
    assert stops(SFTTrainer, feed([[1, 2, 99]])).eos_token_id == 100


def test_a_model_given_by_name_gets_our_loss_and_a_resumed_run_ends_alike(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    settings = {"save_strategy": "steps", "save_steps": 2, "train_sampling_strategy": "random"}
    whole, resumed = (build(SFTTrainer, str(tmp_path / "model"), config(tmp_path, **settings), feed()) for _ in "ab")
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(runs.trainable(whole), runs.trainable(resumed)) and "one op" in repr(whole.model)


@pytest.mark.filterwarnings("ignore:.* deprecated:FutureWarning")
def test_compute_metrics_gets_the_logits(tmp_path):
    def of_targets(prediction):
        logits, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
        return {"largest": float(logits[labels != IGNORE].max())}

    actual, expected, _, said = both(tmp_path, options=lambda: {"compute_metrics": of_targets})
    assert_same(actual, expected)
    assert said == [] and "eval_largest" in actual[0][-1]


def test_logits_that_the_stand_in_cannot_follow_are_scored_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("fastfeed.models.head.formula.Formula.after", lambda *_: None)
    actual, expected, _, said = both(tmp_path)
    assert_same(actual, expected)
    assert len(said) == 1 and "gained nothing" in said[0]


def own_loss(outputs, labels, num_items_in_batch=None):
    return outputs.logits[:, :-1][labels[:, 1:] != IGNORE].square().mean()


def hooked():
    model = llama()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


def with_replaced_forward():
    model = llama()
    model.forward = torch.no_grad()(model.forward)
    return model


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("label_smoothing_factor", {"label_smoothing_factor": 0.1}),
        ("compute_loss_func", {"options": lambda: {"compute_loss_func": own_loss}}),
        (
            "prompt tuning",
            {"options": lambda: {"peft_config": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")}},
        ),
        ("hooked", {"model": hooked}),
        ("forward is not", {"model": with_replaced_forward}),
    ],
)
@pytest.mark.filterwarnings("ignore:.* deprecated:FutureWarning")
def test_what_our_loss_cannot_do_is_left_to_trls_with_one_warning(cause, arguments, tmp_path):
    actual, expected, _, said = both(tmp_path, **arguments)
    assert_same(actual, expected)
    assert len(said) == 1 and OWN_LOSS in said[0] and cause in said[0]


def test_a_model_that_is_unfused_again_still_trains(tmp_path):
    expected = run(build(trl.SFTTrainer, llama(), config(tmp_path), dataset()))
    trainer = build(SFTTrainer, fuse(llama()), config(tmp_path), feed(ANSWERS))
    unfuse(trainer.model)
    with pytest.warns(UserWarning, match="unfused"):
        assert_same(run(trainer), expected)


WARNED = {
    "packing": True,
    "eval_packing": True,
    "padding_free": True,
    "packing_strategy": "wrapped",
    "max_length": 8,
    "pad_to_multiple_of": 8,
    "truncation_mode": "keep_end",
    "shuffle_dataset": True,
    "dataset_text_field": "body",
    "dataset_num_proc": 2,
    "eos_token": "w5",
    "completion_only_loss": False,
}
REFUSED = {"chat_template_path": "template.jinja", "assistant_only_loss": True, "completion_only_loss": True}
TAKE_EFFECT = {"model_init_kwargs", "trust_remote_code", "router_aux_loss_coef", "loss_type", "activation_offloading"}
HOLD_ALREADY = {"dataset_kwargs", "pad_token"}  # a feed is never prepared, and its padding is never learnt


def test_every_option_of_the_installed_trl_is_accounted_for():
    own, inherited = (
        {each.name for each in dataclasses.fields(kind)} for kind in (trl.SFTConfig, transformers.TrainingArguments)
    )
    assert own - inherited == {*WARNED, *REFUSED, *TAKE_EFFECT, *HOLD_ALREADY}


@pytest.mark.parametrize("name", WARNED)
def test_an_option_that_cannot_act_on_a_feed_is_named_in_one_warning(name, tmp_path):
    with warned() as said:
        build(
            SFTTrainer, llama(), config(tmp_path, **{name: WARNED[name]}), feed(ANSWERS, shuffle=False), feed(ANSWERS)
        )
    assert len(said) == 1 and said[0].startswith(f"{name}={WARNED[name]!r} has no effect")


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_would_change_what_is_learnt_is_refused(name, pack, tmp_path):
    with pytest.raises(ValueError, match=name):
        build(SFTTrainer, llama(), config(tmp_path, **{name: REFUSED[name]}), feed(seq_len=16, pack=pack))


def test_a_formatting_function_columns_and_a_later_feed_are_named_too(tmp_path):
    with pytest.warns(UserWarning, match="formatting_func does not run"):
        trainer = build(SFTTrainer, llama(), config(tmp_path, eval_packing=False), feed(), formatting_func=str)
    with pytest.warns(UserWarning, match="eval_packing=False"):
        trainer.evaluate(feed(seq_len=16, pack=True))
    with pytest.raises(ValueError, match="serves columns"):
        build(SFTTrainer, llama(), config(tmp_path), feed(as_columns({"input_ids": DOCUMENTS})))


def test_skipping_the_preparation_changes_nothing_for_a_feed(tmp_path):
    assert_same(*both(tmp_path, dataset_kwargs={"skip_prepare_dataset": True})[:2])


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.slow
def test_on_a_gpu_the_steps_between_two_logs_do_not_synchronize(pack, gpu, tmp_path):
    class Strict(transformers.TrainerCallback):
        """From the end of the first step, which checks kernels and probes the model, to the end of the last."""

        def on_step_end(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if state.global_step < state.max_steps else "default")

    rows = {"seq_len": 12, "pack": pack}
    settings = {"logging_steps": 3, "max_steps": 3, "logging_nan_inf_filter": False, "per_device_train_batch_size": 2}
    expected = run(build(SFTTrainer, llama(), config(tmp_path, **settings), feed(ANSWERS, 2, **rows)))
    with runs.fresh_accelerate():
        args = config(tmp_path, use_cpu=False, **settings)
        trainer = build(SFTTrainer, llama(), args, FastFeed(ANSWERS, 2, device="cuda:0", **rows), callbacks=[Strict])
        actual = run(trainer)
    assert_same(actual, expected)
    assert "one op with lm_head" in repr(trainer.model) and "2 activations, 5 RMS norms" in repr(trainer.model)

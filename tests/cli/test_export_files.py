"""An export has its base's class and files, changed as little as can be, and says only how it can be served."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastfeed.cli import weights
from fastfeed.cli.export import files
from fastfeed.cli.run.opening import SavedModel
from tests.support import exports, runs
from tests.support.chat_samples import TEMPLATES, turns
from tests.support.exports import END, IDS, llama, save_base
from tests.support.runs import refusal

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train

BOTH_KINDS = pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, **IDS}
PROMPT = torch.tensor([[257, 72, 105, 258, 10, 257, 89]])


@pytest.fixture
def export(command):
    def run(name="run"):
        status, out, err = command("export", name, "out")
        assert (status, err) == (0, "")
        return out

    return run


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, *removed, **added):
    Path(path).write_text(json.dumps({key: each for key, each in read(path).items() if key not in removed} | added))


def add_to_base(*names):
    for name in names:
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text(f'{{"name": "{name}"}}')


def is_copied(name):
    return Path("out", name).read_bytes() == Path("base", name).read_bytes()


def multimodal():
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=SIZES | layers, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


@BOTH_KINDS
def test_the_bases_files_are_copied_as_they_are_but_none_of_its_weights(train, export, options):
    save_base(transformers.Olmo3ForCausalLM(transformers.Olmo3Config(**SIZES, num_hidden_layers=4)))
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
    edit("base/config.json", "rope_parameters", "dtype", rope_theta=500000, rope_scaling=yarn, torch_dtype="float32")
    add_to_base("LICENSE", "README.md", "more.json", "model.gguf", "pytorch_model.bin", "onnx/config.json", ".env")
    train(*options, data="text.txt")
    export()
    kept = {"LICENSE", "README.md", "more.json", "config.json", "tokenizer.json", "tokenizer_config.json"}
    written = {"model.safetensors", "generation_config.json", "chat_template.jinja", "Modelfile", "export.json"}
    assert {path.name for path in Path("out").iterdir()} == kept | written
    assert all(map(is_copied, kept - {"tokenizer_config.json"}))
    assert read("out/tokenizer_config.json") == read("base/tokenizer_config.json") | {"add_bos_token": False}


def test_a_run_that_was_trained_on_from_a_run_has_the_first_bases_files(train, export):
    add_to_base("LICENSE")
    train("--lora", 2)
    train(model="run", out="second")
    train("--lora", 2, model="second", out="third")
    export("third")
    assert is_copied("LICENSE") and not Path("out/run.json").exists()


@pytest.mark.parametrize("fate", ["gone", "another model", "another tokenizer"])
def test_a_whole_run_takes_no_file_that_is_no_longer_its_own(train, export, fate):
    train()
    add_to_base("tokenizer.model")
    if fate == "gone":
        shutil.rmtree("base")
    elif fate == "another model":
        save_base(llama(rms_norm_eps=0.1))
    else:
        tokenizer = AutoTokenizer.from_pretrained("base")
        tokenizer.add_tokens(["Yes"])
        tokenizer.save_pretrained("base")
    assert ("none of its files" in export()) == (fate != "another tokenizer")
    assert read("out/config.json")["rms_norm_eps"] == read("run/config.json")["rms_norm_eps"]
    assert len(AutoTokenizer.from_pretrained("out")) == END + 1 and not Path("out/tokenizer.model").exists()


def test_data_and_logs_beside_a_model_stay_behind(train, export):
    shutil.copy("chats.json", "base")
    train(data="base/chats.json")
    export()
    assert not Path("out/chats.json").exists()
    add_to_base("train.log", "preprocessor_config.json")
    train("--overwrite", out="base")
    export("base")
    assert is_copied("preprocessor_config.json")
    assert not {"chats.json", "train.log", "run.json", "loss.png"} & {path.name for path in Path("out").iterdir()}


def test_programs_that_know_only_the_older_keys_find_the_rope_and_the_added_tokens(train, export):
    save_base(llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 12345.0}))
    add_to_base("tokenizer.model")
    train()
    export()
    config = read("out/config.json")
    assert (config["rope_theta"], config["rope_scaling"]["type"], config["rope_scaling"]["factor"]) == (
        12345,
        "linear",
        2,
    )
    assert is_copied("tokenizer.model") and read("out/added_tokens.json")["<|end|>"] == END
    assert read("out/tokenizer_config.json")["added_tokens_decoder"][str(END)]["special"]


def test_gguf_is_told_of_no_space_after_control_tokens_and_transformers_splits_text_as_before(train, export):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *map(chr, range(33, 127)), "\n"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[])
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES["tags"]
    tokenizer.save_pretrained("base")
    add_to_base("tokenizer.model")
    train()
    export()
    assert read("out/tokenizer_config.json")["add_prefix_space"] is False
    assert AutoTokenizer.from_pretrained("out").tokenize("a<|end|>a") == ["\u2581", "a", "<|end|>", "a"]


def test_no_copy_of_the_bases_template_or_end_is_left_stale(train, export):
    Path("base/chat_template.jinja").unlink()
    edit("base/tokenizer_config.json", chat_template=TEMPLATES["tags"])
    Path("base/special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": "images:" + TEMPLATES["tags"]}))
    train("--system", "Be B.", "--seq-len", 64)
    export()
    assert "chat_template" not in read("out/tokenizer_config.json")
    assert read("out/special_tokens_map.json") == {"eos_token": "<|end|>"}
    of_processor = read("out/chat_template.json")["chat_template"]
    rendered = AutoTokenizer.from_pretrained("out").apply_chat_template(
        turns("a"), chat_template=of_processor, tokenize=False
    )
    assert rendered.startswith("images:<|turn|>system\nBe B.")


@pytest.mark.parametrize("is_recorded", [False, True], ids=["a new run", "a run that recorded it"])
def test_a_pad_token_with_no_embedding_is_not_generated(train, export, is_recorded):
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens([f"<{number}>" for number in range(70)])
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    tokenizer.save_pretrained("base")
    train("--lora", 2)
    if is_recorded:
        edit("run/generation_config.json", pad_token_id=tokenizer.pad_token_id)
    export()

    def stop_the_first_row(ids, scores):
        return scores.index_put((torch.tensor(0), torch.tensor(END)), torch.tensor(1e9))

    model = AutoModelForCausalLM.from_pretrained("out")
    replies = model.generate(torch.tensor([[5], [7]]), max_new_tokens=3, logits_processor=[stop_the_first_row])
    assert replies.shape == (2, 4) and replies.max() < IDS["vocab_size"]


@BOTH_KINDS
@pytest.mark.parametrize("was_loaded_whole", [True, False], ids=["today's run", "a released run"])
def test_a_multimodal_base_is_exported_whole(train, export, monkeypatch, options, was_loaded_whole):
    save_base(multimodal())
    add_to_base("preprocessor_config.json")
    with monkeypatch.context() as patch:
        if not was_loaded_whole:
            patch.setattr(weights, "auto_class", lambda *_: AutoModelForCausalLM)
        train(*options)
    export()
    assert read("out/config.json")["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    before, after = load_file("base/model.safetensors"), load_file("out/model.safetensors")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and not any("visual" in name for name in changed) and is_copied("preprocessor_config.json")
    whole = transformers.AutoModelForImageTextToText.from_pretrained("out")
    torch.testing.assert_close(whole(PROMPT).logits, SavedModel("run").load(torch.float32, "cpu")(PROMPT).logits)


@pytest.mark.parametrize("shard_size", ["5GB", "50KB"])
def test_tensors_that_transformers_skips_are_kept_but_no_stale_copy_of_a_tied_one(
    train, export, monkeypatch, shard_size
):
    monkeypatch.setattr(files, "SHARD_SIZE", shard_size)
    save_base(llama(tie_word_embeddings=True))
    stored = load_file("base/model.safetensors")
    more = {"mtp.fc.weight": torch.ones(3), "lm_head.weight": stored["model.embed_tokens.weight"].clone()}
    save_file(stored | more, "base/model.safetensors", {"format": "pt"})
    train()
    export()
    places = {name: shard.name for shard in Path("out").glob("*.safetensors") for name in load_file(shard)}
    assert places.keys() == {*stored, "mtp.fc.weight"}
    assert shard_size == "5GB" or read("out/model.safetensors.index.json")["weight_map"] == places


def test_a_hub_bases_small_files_are_fetched_and_a_processor_is_not_done_without(train, command, monkeypatch):
    save_base(multimodal())
    snapshot = Path("cache/models--owner--name/snapshots", "a" * 40).absolute()
    shutil.copytree("base", snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(snapshot.parents[2]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    train("--lora", 2, model="owner/name")
    assert "connect to the hub" in refusal(command("export", "run", "out"))

    on_the_hub = ["preprocessor_config.json", "onnx/model.onnx", "tf_model.h5"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: on_the_hub)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, file, revision: (snapshot.parent / revision / file).write_text("{}"),
    )
    assert command("export", "run", "out")[::2] == (0, "")
    assert Path("out/preprocessor_config.json").exists() and not (snapshot / "tf_model.h5").exists()


def test_only_a_way_that_works_for_the_model_is_printed(train, export):
    save_base(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SIZES, num_hidden_layers=1, head_dim=8)))
    train()
    said = export()
    assert said.index("convert_hf_to_gguf.py out --outfile out/model.gguf") < said.index("ollama create")
    save_base(transformers.OPTForCausalLM(transformers.OPTConfig(**SIZES, num_hidden_layers=1, ffn_dim=16)))
    train(out="opt")
    said = export("opt")
    assert "OPTForCausalLM.from_pretrained('out')" in said and "llama" not in said


def test_adapters_on_a_tied_head_give_an_untied_model(train, export):
    save_base(llama(tie_word_embeddings=True))
    train("--lora", 2, "--lora-targets", "lm_head")
    export()
    assert read("out/config.json")["tie_word_embeddings"] is False
    stored = load_file("out/model.safetensors")
    assert torch.equal(
        stored["model.embed_tokens.weight"], load_file("base/model.safetensors")["model.embed_tokens.weight"]
    )
    assert not torch.equal(stored["model.embed_tokens.weight"], stored["lm_head.weight"])

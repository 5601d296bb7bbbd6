"""BERT under Trainer: classification with rows grouped by length, then masked-language modelling."""

from datasets import Dataset
from manual import sentences
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, BertForSequenceClassification, TrainingArguments

from fastfeed import FastFeed, by_length, masked
from fastfeed.integrations.trainer import Trainer

tokenizer, texts = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"), sentences(128)
table = Dataset.from_dict({"text": texts, "label": [int("," in text) for text in texts]})
table = table.map(lambda rows: tokenizer(rows["text"]), batched=True)
config = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)

for model, source in (
    (BertForSequenceClassification(config), by_length(table)),  # or from_pretrained
    (BertForMaskedLM(config), masked(table.remove_columns("label"), tokenizer)),
):
    feed = FastFeed(source, 16, pad_id=tokenizer.pad_token_id)
    arguments = TrainingArguments("runs/bert", num_train_epochs=3, learning_rate=5e-3, prediction_loss_only=True)
    trainer = Trainer(model, arguments, train_dataset=feed, eval_dataset=feed)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"{type(model).__name__}: loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")

"""The private methods of Trainer and SFTTrainer that fastfeed's subclasses override."""

# A subclass can override a method only in its own body, so these are reached outside fastfeed/upstream/.
TRAINER_METHODS = (
    "_clip_grad_norm",
    "_get_collator_with_removed_columns",
    "_get_dataloader",
    "_get_eval_sampler",
    "_get_grad_norm",
    "_get_num_items_in_batch",
    "_get_train_sampler",
    "_maybe_log_save_evaluate",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
    "_track_num_input_tokens",
)
SFT_TRAINER_METHODS = ("_prepare_dataset", "_reject_skip_prepare_without_labels")

"""The fused loss in a model: its targets, and a stand-in that follows the logits from the output layer to the loss."""

"""The fused loss in a model: its targets, and a stand-in that follows the logits from the output layer to the loss."""

from fastfeed.models.head import targets as counts  # noqa: F401  # MOVED

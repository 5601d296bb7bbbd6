"""Cross-entropy losses that never hold all the logits in fp32."""

from fastfeed.loss.functional import cross_entropy, linear_cross_entropy, log_probs
from fastfeed.loss.modules import CrossEntropyLoss, LinearCrossEntropyLoss

__all__ = ["CrossEntropyLoss", "LinearCrossEntropyLoss", "cross_entropy", "linear_cross_entropy", "log_probs"]

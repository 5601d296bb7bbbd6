"""Replays a backbone's forward and backward as CUDA graphs. The head, the loss and the optimizer stay eager."""

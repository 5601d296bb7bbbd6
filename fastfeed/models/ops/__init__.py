"""The ops that a fused model's layers run. Each joins a Triton kernel, its reference in torch, and their gradient.

They are autograd functions. Registered ops would take more host time, and torch.compile could not fuse them.
"""

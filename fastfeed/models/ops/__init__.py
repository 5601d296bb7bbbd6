"""The ops that a fused model's layers run: each is a Triton kernel, its reference in torch, and their gradient.

They are autograd functions and not registered ops, which cost the host more, and which torch.compile could not fuse.
"""

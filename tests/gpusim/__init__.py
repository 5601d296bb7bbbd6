"""Run GPU code with no GPU. docs/contributing.md says what each part proves, and what it cannot.

driver    Triton's real launch path, compiling for any target
ptx       that PTX, translated to C and run on the CPU (runtime.c, hopper.c)
streams   happens-before checking, for streams and the caching allocator
tensors   CPU tensors that answer as CUDA tensors, and refuse what those refuse
autocast  the ops that CUDA's autocast runs in fp32
generators  each card's random numbers
graphs    CUDA graphs, with their memory in pools
cuda      stand-ins for torch.cuda, tying the rest together
ledger    a card that counts launches, bytes and FLOPs instead of computing
inductor  the same counts for torch.compile, from its own schedule for an H100
"""

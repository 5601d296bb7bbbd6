"""Adapters for Trainer, TRL and accelerate. `import fastfeed` loads none of them."""

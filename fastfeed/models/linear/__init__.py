"""The one autograd function for a fused model's linear layers. Merged weights, LoRA, 4 bits and fp8 are its cases."""

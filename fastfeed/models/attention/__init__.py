"""Attention in a fused model, which keeps packed documents apart without computing the scores between them."""

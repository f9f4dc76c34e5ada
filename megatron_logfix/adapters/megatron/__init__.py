"""Megatron and its forks: `loop` wraps the training module, and the rest serve one step of it."""

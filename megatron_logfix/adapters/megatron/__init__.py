"""Megatron and its forks. Start with `loop`, which wraps a fork's training module."""

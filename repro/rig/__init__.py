"""Runs an unedited Megatron fork's own training loop on the CPU."""

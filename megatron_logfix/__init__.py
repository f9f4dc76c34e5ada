"""Truthful training logs, and steps that survive a NaN."""

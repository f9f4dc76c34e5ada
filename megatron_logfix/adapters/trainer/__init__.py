"""The Hugging Face Trainer. Start with `loop`."""

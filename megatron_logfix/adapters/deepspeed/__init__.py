"""DeepSpeed: `engine` wraps the engine, `update` is one step, and the rest say what its numbers mean."""

"""The memory-aware training step: planning, execution and out-of-memory recovery."""

"""The task-independent training loop, with its recipes, validation and checkpoints."""

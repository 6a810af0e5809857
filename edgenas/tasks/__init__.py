"""One package per task, and the registry that resolves a task's name."""

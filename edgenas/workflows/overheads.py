"""The costs besides training steps that every time-limited schedule allows for."""

SHUTDOWN_RESERVE_S = 0.4
"""For the last writes and the interpreter's exit."""
VALIDATION_COST_FRACTION = 0.45
"""The time to validate on an image, as a fraction of the time to train on it."""

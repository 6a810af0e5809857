"""Types, errors, units and protocols that every package shares. Nothing here imports torch."""

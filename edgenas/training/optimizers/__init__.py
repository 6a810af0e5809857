"""Optimizers that run inside a CUDA graph."""

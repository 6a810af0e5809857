"""The default space: staged convolutional networks, designed for low latency."""

"""One latency backend per inference runtime."""

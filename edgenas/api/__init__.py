"""The public Python functions. Each validates its options and calls one workflow."""

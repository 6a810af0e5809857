"""Converting torch modules to ONNX, and transforming and analyzing the graphs."""

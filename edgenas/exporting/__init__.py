"""The export path: convert, quantize, build, verify, benchmark and write a bundle."""

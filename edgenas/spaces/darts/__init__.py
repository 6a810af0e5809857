"""The cell space of DARTS (Liu, Simonyan and Yang, 2019)."""

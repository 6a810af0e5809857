"""`edgenas caption`."""

"""Search spaces, which map a genotype to a plain torch module."""

"""CA-NAS: a cultural algorithm with a population of genotypes and five knowledge sources."""

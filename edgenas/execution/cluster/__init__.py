"""Running jobs on a cluster: the coordinator's side and the worker's side."""

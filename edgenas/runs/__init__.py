"""The run directory: its event log, its weights, and the state that the events reduce to."""

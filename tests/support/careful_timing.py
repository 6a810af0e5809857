"""A shorter careful timing, for tests that do not depend on a latency's precision."""

from dataclasses import replace

from edgenas.measurement import timing


def shorten_careful_timing(monkeypatch):
    """Time one load of the model. The full timing is most of a small model's export."""
    round_count = timing.CAREFUL.rounds_per_load
    config = replace(timing.CAREFUL, min_rounds=round_count, max_rounds=round_count)
    monkeypatch.setattr(timing, "CAREFUL", config)

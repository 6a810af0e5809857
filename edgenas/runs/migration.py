"""Upgrades the events of run format 1 as they are read. The stored files are never rewritten.

A resumed run mixes formats, and a copied log has no header, so each event is judged by its fields.
`tasks.registry` upgrades the fields that name the task.
"""

import math
from typing import Any

from edgenas.core.records import JsonObject

_SCORE_KEYS = ("score", "winner_score")


def migrate_event(stored: Any) -> Any:
    """Return a line's JSON value in the current format. Raises KeyError or TypeError if damaged."""
    scores = {key: _migrate_score(stored[key]) for key in _SCORE_KEYS if key in stored}
    if stored["event"] == "start" and "op_prices" in stored:
        return {"space": "darts", **stored}  # the first supernet runs did not name their space
    return {**stored, **scores} if scores else stored


def _migrate_score(score: JsonObject) -> JsonObject:
    """Add the fields that format 1 derived: a binomial standard error, and ranking by loss."""
    if "standard_error" in score:
        return score
    count = score.get("effective_images") or score["images"]
    error = (score["error"] * count + 1) / (count + 2)
    standard_error = math.sqrt(error * (1 - error) / count)
    return {**score, "standard_error": standard_error, "ranking_key": score["loss"]}

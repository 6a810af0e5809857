"""Reporting a training's memory plan together with the location of its images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples
from edgenas.training.step.planner import PlanChange


class PlanReport(PlanChange):
    """The fields of a `plan` event that a training supplies."""

    resident_images: bool
    """Whether the training images are in the device's memory."""


class PlanReporter:
    """Converts a Planner's changes to PlanReports, and passes them to `on_plan`."""

    def __init__(
        self, on_plan: Callable[[PlanReport], object], loader: BatchLoader, examples: Examples
    ) -> None:
        self._on_plan, self._loader, self._examples = on_plan, loader, examples
        self._deferred_changes: list[PlanChange] | None = None

    def report(self, change: PlanChange) -> None:
        if self._deferred_changes is not None:
            self._deferred_changes.append(change)
            return
        is_resident = self._loader.is_resident(self._examples)
        self._on_plan(PlanReport(**dict(change), resident_images=is_resident))

    @contextmanager
    def defer_reports(self) -> Iterator[None]:
        """Report the block's changes at its end, because residency depends on the first plan."""
        self._deferred_changes = changes = list[PlanChange]()
        try:
            yield
        finally:
            self._deferred_changes = None
        for change in changes:
            self.report(change)

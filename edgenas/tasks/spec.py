"""The part of a task that needs no torch: its data, its metric and its options."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from edgenas.core.errors import EdgenasError
from edgenas.core.evaluation import Evaluator, MetricSpec
from edgenas.core.options import format_option, validate_options
from edgenas.core.records import ImageSize, JsonObject, Precision, Record
from edgenas.data.listing import Listing
from edgenas.data.targets import Targets
from edgenas.runner.images import ResizeMode
from edgenas.spaces.requirements import BackboneRequirements

SpecT = TypeVar("SpecT", bound="TaskSpec")


class FixedSchedule(NamedTuple):
    epochs: float
    batch_size: int


class ExportResults(Protocol):
    """Evaluates an exported model and its sources on demand. Each result is computed once."""

    precision: Precision
    """That of the exported model."""

    def evaluate(self, split: str, *models: str) -> dict[str, Any]:
        """Return each model's Evaluator on the "val" or "test" images, by the model's name.

        A name is `precision` for the exported model, "fp32" for its ONNX graphs before any
        reduction of precision, or "pytorch".
        """

    def count_calls(self) -> dict[str, float]:
        """Return the mean number of calls of each graph for one test image."""


class TaskSpec(Record):
    """A task, configured for one dataset. The run stores it in its `start` event."""

    name: str
    """The key in the registry. A subclass gives it a default."""

    primary_metric: ClassVar[MetricSpec]
    resize_mode: ClassVar[ResizeMode] = "stretch"
    backbone_requirements: ClassVar[BackboneRequirements] = BackboneRequirements()
    annotations_key: ClassVar[str | None] = None
    """The key of `Dataset.annotations` in dataset.json. None if the labels are the targets."""
    train_command: ClassVar[str] = "train"
    """The edgenas command that starts and resumes a training of this task."""
    image_directory_option: ClassVar[str] = "--data"
    """The option of `train_command` that names the images' directory."""
    supports_distillation: ClassVar[bool] = False
    supports_batching: ClassVar[bool] = True
    """Whether `export --max-batch` can make axis 0 of the graphs dynamic."""
    precisions: ClassVar[tuple[Precision, ...]] = ("fp32", "fp16", "int8")
    """Only a task with a single graph can support int8."""
    reported_manifest_keys: ClassVar[tuple[str, ...]] = ()
    """The task's fields of bundle.json that report.json repeats."""
    optional_bundle_files: ClassVar[tuple[str, ...]] = ()
    """Files that only some exports write, so that another export must remove them."""
    export_options: ClassVar[tuple[str, ...]] = ()
    """The fields that options of `edgenas export` set. Declare them with `exclude=True`."""

    @classmethod
    @abstractmethod
    def list_images(cls, source: str, options: JsonObject) -> Listing:
        """List the images and annotations of `source`. `options` are the request's task fields."""

    @classmethod
    @abstractmethod
    def from_targets(
        cls: type[SpecT], classes: list[str], train_targets: Targets, options: JsonObject
    ) -> SpecT:
        """Configure the task for a new run's training targets."""

    @abstractmethod
    def create_evaluator(self, classes: list[str], targets: Targets) -> Evaluator: ...

    @abstractmethod
    def summarize_export(self, results: ExportResults) -> JsonObject:
        """Return the task's fields of report.json. Its `pytorch_check` extends the shared one."""

    @classmethod
    def has_fixed_schedule(cls) -> bool:
        return cls.get_fixed_schedule is not TaskSpec.get_fixed_schedule

    def get_fixed_schedule(
        self, train_count: int, batch_size: int | None, max_batch_size: int
    ) -> FixedSchedule | None:
        """Return the default final training, which --time shortens and never extends.

        With None, a short trial measures the training's speed, and the training fills --time.
        """
        return None

    def list_input_sizes(self, typical_size: ImageSize, *, pretrained: bool) -> list[ImageSize]:
        """Return the input sizes that a search tries, in ascending order."""
        from edgenas.data import sizes  # it imports Pillow, which a report does not need

        if pretrained:
            return sizes.list_pretrained_sizes(typical_size)
        return sizes.list_input_sizes(typical_size)

    def configure_export(
        self: SpecT, precision: Precision, max_batch: int, **options: Any
    ) -> SpecT:
        """Return a copy with the `options` that are not None. Raises if one does not apply."""
        provided = {name: value for name, value in options.items() if value is not None}
        unsupported = [name for name in provided if name not in self.export_options]
        if max_batch > 1 and not self.supports_batching:
            unsupported.append("max_batch")
        if unsupported:
            raise EdgenasError(
                f"{format_option(unsupported[0])} does not apply to this run's task, {self.name}."
            )
        if precision not in self.precisions:
            raise EdgenasError(
                f"The task {self.name} cannot be exported in {precision}. "
                f"Pass --precision {' or '.join(self.precisions)}."
            )
        return validate_options(type(self), **dict(self) | provided)

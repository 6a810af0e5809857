"""Running a MeasureJob: converting a network's graphs, counting them and timing them."""

from collections.abc import Callable

from edgenas.core.records import Latency, Measurement
from edgenas.device.guard import MemoryGuard
from edgenas.execution.jobs import MeasureJob
from edgenas.exporting.model_conversion import convert_model
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.timing import combine_latencies
from edgenas.tasks.registry import create_task


def measure_network(
    job: MeasureJob,
    guard: MemoryGuard,
    time_model: Callable[[BenchmarkModel], Latency] | None = None,
) -> Measurement:
    """Return the cost of one image, with each graph weighted by its calls.

    `time_model` times one FP32 graph. Without it, the result has no latency.
    """
    task = create_task(job.task)
    converted = convert_model(task, job.architecture, guard)
    latency = None
    if time_model is not None:
        # The latency cache offers an architecture's latency to later searches, so only a graph
        # that is the whole network may carry the architecture.
        architecture = job.architecture if len(converted.graphs) == 1 else None
        latency = combine_latencies(
            [
                (time_model(BenchmarkModel(model, spec.module, architecture)), spec.calls_per_image)
                for spec, model in converted.graphs
            ]
        )
    stages = converted.summarize_stages()
    return Measurement(
        latency=latency,
        params=converted.model.count_params(),
        macs=sum(stage.macs for stage in stages),
        stages=stages,
        warnings=task.list_warnings(converted.model),
    )

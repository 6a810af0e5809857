"""Creating and verifying a bundle on a cluster's target, from images that are decoded locally."""

import tempfile
from functools import partial
from pathlib import Path

from edgenas.core.progress import ProgressReporter
from edgenas.data.decoding import format_unreadable
from edgenas.data.raw_dataset import write_raw_dataset
from edgenas.device.guard import MemoryGuard
from edgenas.execution.cluster.dispatcher import Dispatcher
from edgenas.execution.cluster.messages import (
    ExportRequest,
    ProgressUpdate,
    StageUpdate,
    WarningUpdate,
    WorkerUpdate,
)
from edgenas.execution.cluster.transport.file_transfer import read_file_chunks
from edgenas.exporting.job import ExportJob, ExportResult
from edgenas.onnx_graph.quantization.calibration import CALIBRATION_IMAGE_COUNT


def export_bundle_remotely(
    job: ExportJob, dispatcher: Dispatcher, guard: MemoryGuard, progress: ProgressReporter
) -> ExportResult:
    """Send the target the images that an export reads, and return the bundle that it creates."""
    progress.start_stage("Reading images")
    height, width = job.candidate.architecture["input_size"]
    calibration_split = job.dataset.train.subsample(CALIBRATION_IMAGE_COUNT)
    dataset = job.dataset.model_copy(update={"train": calibration_split})
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        raw_dataset, unreadable = write_raw_dataset(
            directory, dataset, (height, width), job.spec.resize_mode, guard
        )
        if unreadable:
            progress.show_warning(f"Skipped unreadable images: {format_unreadable(unreadable)}")
        read_chunks = partial(read_file_chunks, *sorted(directory.iterdir()))
        digest = dispatcher.connection.register_artifact(read_chunks)
        request = ExportRequest(job._replace(dataset=raw_dataset), digest)
        result: ExportResult = dispatcher.run(request, partial(_forward_update, progress))
    unreadable_count = len(dataset.test.paths) - len(raw_dataset.test.paths)
    return result._replace(report=result.report | {"test_images_unreadable": unreadable_count})


def _forward_update(progress: ProgressReporter, update: WorkerUpdate) -> None:
    match update:
        case StageUpdate(name):
            progress.start_stage(name)
        case ProgressUpdate(fraction):
            progress.set_progress(fraction)
        case WarningUpdate(text):
            progress.show_warning(text)

"""Routing, resubmission and pausing, on a fake connection."""

from collections import deque

import pytest

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import MeasurementConditions, MemoryUsage, Schedule
from edgenas.device.guard import InsufficientMemoryError
from edgenas.device.profiles import load_profile
from edgenas.execution.cluster.dispatcher import Dispatcher
from edgenas.execution.cluster.messages import (
    CheckpointUpdate,
    MeasureRequest,
    ProgressUpdate,
    TrainRequest,
    WorkerReply,
)
from edgenas.execution.cluster.roles import TargetSelector, WorkerCapabilities
from edgenas.execution.cluster.transport.endpoint import Endpoint
from edgenas.execution.cluster.transport.protocol import Message, MessageKind, WorkerInfo
from edgenas.execution.jobs import TrainJob
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.training.checkpoint import Checkpoint, TrainerState

MEMORY = MemoryUsage(kind="RAM", budget_bytes=4, limit_bytes=3, used_bytes=1, peak_bytes=2)
CHECKPOINT = Checkpoint(position=TrainerState(steps=7), tensors=b"")
TRAIN_REQUEST = TrainRequest(
    TrainJob(
        task=ClassificationSpec(class_count=2),
        architecture={},
        schedule=Schedule(epochs=1, batch_size=8),
    ),
    {},
)
MEASURE_REQUEST = MeasureRequest(None, load_profile("cpu").latency, None)


def create_worker(name, role, profile_name="cpu", power_mode=None):
    profile, conditions = load_profile(profile_name), None
    if role != "train":
        conditions = MeasurementConditions(
            device="Board",
            runtime=profile.latency.runtime,
            runtime_version="1",
            precision="fp32",
            power_mode=power_mode,
        )
    capabilities = WorkerCapabilities(role=role, profile=profile, conditions=conditions)
    resources = frozenset(capabilities.list_resources())
    return WorkerInfo(name, resources, capabilities.model_dump(mode="json"))


class FakeConnection:
    """Delivers the messages that a test queues. Each `receive` advances `time_s` by 1."""

    def __init__(self, workers, tls=None):
        self.endpoint = Endpoint(host="127.0.0.1", port=8786, tls=tls)
        self.workers, self.messages, self.time_s = list(workers), deque(), 0.0
        self.requests, self.resources, self.cancelled_keys = [], [], []

    def list_workers(self):
        return list(self.workers)

    def submit(self, request, resource):
        self.requests.append(request)
        self.resources.append(resource)
        return str(len(self.requests) - 1)

    def cancel(self, key):
        self.cancelled_keys.append(key)

    def receive(self, timeout_s):
        self.time_s += 1
        return self.messages.popleft() if self.messages else None


class RecordingProgress(ProgressReporter):
    def __init__(self):
        self.warnings = []

    def show_warning(self, text):
        self.warnings.append(text)


class Harness:
    """A Dispatcher with its fakes. The worker list is never cached."""

    def __init__(self, connection, **selector_fields):
        self.connection, self.progress = connection, RecordingProgress()
        self.clock = Clock(lambda: connection.time_s)
        selector = TargetSelector(**selector_fields)
        self.dispatcher = Dispatcher(connection, selector, self.clock, self.progress, 0)

    def deliver(self, kind, value, key=None):
        """Have the dispatcher handle a message of the request `key`, by default the latest."""
        key = key or str(len(self.connection.requests) - 1)
        self.connection.messages.append(Message(key, kind, value))
        self.poll()

    def poll(self):
        assert self.dispatcher.wait([], 0) is None

    def lose_running_worker(self, name="a"):
        self.deliver(MessageKind.STARTED, name)
        self.deliver(MessageKind.LOST, name)


@pytest.fixture
def harness():
    workers = [create_worker("target", "measure"), create_worker("a", "train")]
    return Harness(FakeConnection(workers))


def test_wait_returns_the_result_and_its_source(harness):
    updates = []
    future = harness.dispatcher.submit(TRAIN_REQUEST, updates.append)
    other_future = harness.dispatcher.submit(MEASURE_REQUEST)
    harness.deliver(MessageKind.STARTED, "a", key="0")
    harness.deliver(MessageKind.UPDATE, WorkerReply(ProgressUpdate(0.5), MEMORY), key="0")
    assert updates == [ProgressUpdate(0.5)] and not future.done()

    harness.deliver(MessageKind.RESULT, WorkerReply("weights", MEMORY), key="0")
    harness.deliver(MessageKind.STARTED, "target", key="1")
    harness.deliver(MessageKind.RESULT, WorkerReply("latency", MEMORY), key="1")
    assert harness.dispatcher.wait([other_future], 0).result() == "latency"
    assert harness.dispatcher.last_source == ("target", MEMORY)
    assert harness.dispatcher.wait([future], 0).result() == "weights"
    assert harness.dispatcher.last_source == ("a", MEMORY)


def test_run_raises_the_workers_error(harness):
    harness.connection.messages.append(Message("0", MessageKind.ERROR, EdgenasError("no disk")))
    with pytest.raises(EdgenasError, match="no disk"):
        harness.dispatcher.run(TRAIN_REQUEST)


def test_submit_selects_the_resource_by_request_type(harness):
    harness.connection.workers.append(create_worker("gpu", "train", "cuda-torch"))
    harness.dispatcher.submit(MEASURE_REQUEST)
    harness.dispatcher.submit(TRAIN_REQUEST)
    harness.dispatcher.submit(TRAIN_REQUEST, prefer_fastest=True)
    measure_resource = harness.dispatcher.target.measure_resource
    assert harness.connection.resources == [measure_resource, "train", "train on cuda"]


def test_queued_training_falls_back_to_slower_hardware(harness):
    harness.connection.workers.append(create_worker("gpu", "train", "cuda-torch"))
    harness.dispatcher.submit(TRAIN_REQUEST, prefer_fastest=True)
    harness.connection.workers.pop()
    harness.poll()
    assert harness.connection.cancelled_keys == ["0"]
    assert harness.connection.resources == ["train on cuda", "train on cpu"]
    assert not harness.progress.warnings


def test_count_workers_can_exclude_busy_workers(harness):
    harness.dispatcher.submit(TRAIN_REQUEST)
    assert harness.dispatcher.count_workers("train", only_idle=True) == 1
    harness.deliver(MessageKind.STARTED, "a")
    assert harness.dispatcher.count_workers("train", only_idle=True) == 0
    assert harness.dispatcher.count_workers("train") == 1


def test_lost_training_is_resubmitted_with_its_last_checkpoint(harness):
    future = harness.dispatcher.submit(TRAIN_REQUEST)
    harness.deliver(MessageKind.STARTED, "a")
    harness.deliver(MessageKind.UPDATE, WorkerReply(CheckpointUpdate(CHECKPOINT), MEMORY))
    harness.deliver(MessageKind.LOST, "a")
    assert [request.job.checkpoint for request in harness.connection.requests] == [None, CHECKPOINT]
    assert harness.progress.warnings[0].startswith("The worker a was lost.")
    harness.deliver(MessageKind.RESULT, WorkerReply("weights", MEMORY))
    assert future.result(0) == "weights"


def test_second_loss_reduces_memory_and_third_loss_fails(harness):
    future = harness.dispatcher.submit(TRAIN_REQUEST)
    for _ in range(3):
        harness.lose_running_worker()
    assert [request.job.memory_fraction for request in harness.connection.requests] == [1, 1, 0.6]
    with pytest.raises(InsufficientMemoryError, match="3 workers were lost"):
        future.result(0)


def test_checkpoint_resets_the_loss_count(harness):
    future = harness.dispatcher.submit(TRAIN_REQUEST)
    for _ in range(4):
        harness.deliver(MessageKind.UPDATE, WorkerReply(CheckpointUpdate(CHECKPOINT), MEMORY))
        harness.lose_running_worker()
    assert not future.done() and harness.connection.requests[-1].job.memory_fraction == 1


def test_loss_of_a_queued_request_is_not_counted(harness):
    future = harness.dispatcher.submit(TRAIN_REQUEST)
    for _ in range(4):
        harness.deliver(MessageKind.LOST, "a")
    assert not future.done() and harness.connection.requests == 5 * [TRAIN_REQUEST]


def test_lost_measurement_is_resubmitted_unchanged(harness):
    harness.dispatcher.submit(MEASURE_REQUEST)
    for _ in range(2):
        harness.lose_running_worker("target")
    assert harness.connection.requests == 3 * [MEASURE_REQUEST]


@pytest.mark.parametrize(("tls", "option"), [(None, ""), ("certificates", " --tls DIRECTORY")])
def test_clock_pauses_until_a_trainer_joins(tls, option):
    harness = Harness(FakeConnection([create_worker("target", "measure")], tls))
    harness.dispatcher.submit(TRAIN_REQUEST)
    for _ in range(3):
        harness.poll()
    assert harness.clock.elapsed_s == 0
    assert harness.progress.warnings == [
        "Paused, because no worker trains. To continue, start one: "
        f"edgenas cluster worker 127.0.0.1:8786 --role train{option}"
    ]
    harness.connection.workers.append(create_worker("a", "train"))
    harness.poll()
    assert harness.clock.elapsed_s == 1
    assert harness.progress.warnings[1:] == ["A worker has joined, so the command continues."]


def test_clock_runs_while_another_request_is_running(harness):
    harness.dispatcher.submit(TRAIN_REQUEST)
    harness.deliver(MessageKind.STARTED, "a")
    del harness.connection.workers[0]
    harness.dispatcher.submit(MEASURE_REQUEST)
    start_s = harness.clock.elapsed_s
    harness.poll()
    assert harness.clock.elapsed_s == start_s + 1
    (warning,) = harness.progress.warnings
    assert "no worker measures on Board" in warning and warning.endswith("--role measure")


def test_constructor_waits_for_a_matching_target():
    connection = FakeConnection([])
    maxn, low_power = (create_worker(mode, "measure", power_mode=mode) for mode in ("MAXN", "15W"))
    connection.list_workers = iter([[maxn], [maxn], [maxn], [maxn, low_power]]).__next__
    harness = Harness(connection, power_mode="15w")
    assert harness.dispatcher.target.conditions.power_mode == "15W"
    (warning,) = harness.progress.warnings
    assert "no worker measures in the power mode 15w" in warning and "power mode MAXN" in warning


def test_constructor_rejects_targets_that_differ():
    workers = [create_worker(mode, "measure", power_mode=mode) for mode in ("MAXN", "15W")]
    with pytest.raises(EdgenasError, match=r"15W.*MAXN.*--power-mode"):
        Harness(FakeConnection(workers))

"""Commands on a cluster, with a real scheduler and worker processes on loopback."""

import json
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import distributed
import psutil
import pytest
import safetensors.torch
import torch

import edgenas
from edgenas import EdgenasError
from edgenas.api.cluster import list_workers, run_scheduler
from edgenas.execution.cluster.transport import connection, settings
from edgenas.execution.cluster.transport.certificates import create_certificates
from edgenas.execution.cluster.transport.endpoint import parse_endpoint
from edgenas.runs.event_log import EventLog
from edgenas.workflows.search import probing
from tests.support.cluster import (
    Cluster,
    override_version,
    simulate_board,
    slow_down_training,
    wait_for_workers,
    wait_until,
)
from tests.support.datasets import write_class_images
from tests.support.hardware import AGX_ORIN, POWER_MODE_FILE, write_tree
from tests.support.runs import QUICK_SEARCH

pytestmark = pytest.mark.slow

SEARCH_OPTIONS = QUICK_SEARCH | {"evaluations": 6}
GENOTYPE = {"input_size": [16, 16], "stem": {"width": 8}, "stages": [{"width": 8}]}
DISCONNECT_MESSAGE = "Lost the connection to the scheduler"


def read_log(run, *kinds):
    """Return the events of `kinds`, or all, of a run that may be unfinished or not yet created."""
    events = EventLog(Path(run, "events.jsonl")).read()
    return [event for event in events if not kinds or event.event in kinds]


def get_event_workers(run, *kinds):
    return {event.worker for event in read_log(run, *kinds)}


def get_worker_names(workers):
    return {worker.worker_name for worker in workers}


def list_received_files(workers, pattern="*"):
    artifacts = [artifact for worker in workers for artifact in worker.list_artifacts()]
    return [path for artifact in artifacts for path in artifact.glob(pattern)]


def load_winner_weights(run):
    return safetensors.torch.load_file(run.path / "weights" / run.winner.weights)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two `trainers` and one `target`, shared by the tests that stop none of them."""
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.trainers = [
            cluster.start_worker(name, "train", patch=slow_down_training) for name in "ab"
        ]
        cluster.target = cluster.start_worker("target", "measure")
        wait_for_workers(*cluster.trainers, cluster.target)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def search_run(cluster, color_dataset):
    return edgenas.search(
        data=color_dataset, cluster=cluster.address, out=cluster.directory / "run", **SEARCH_OPTIONS
    )


@pytest.fixture
def start_cluster(tmp_path):
    """A function that starts a cluster with no workers, which is stopped after the test."""
    clusters = []

    def start(tls=None):
        clusters.append(Cluster(tmp_path, tls))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.stop()


@pytest.fixture
def genotype_path(tmp_path):
    path = tmp_path / "network.json"
    path.write_text(json.dumps(GENOTYPE))
    return path


@pytest.fixture(scope="module")
def captions_path(tmp_path_factory):
    """A Flickr-style file whose captions name each image's color."""
    root = write_class_images(tmp_path_factory.mktemp("captions"), per_class=20)
    lines = [
        f"{path.relative_to(root)}#{index}\t{template.format(path.parent.name)}"
        for path in sorted(root.glob("*/*.png"))
        for index, template in enumerate(["A square that is {}.", "All {} here"])
    ]
    (root / "captions.txt").write_text("\n".join(lines))
    return root / "captions.txt"


@pytest.fixture
def single_thread():
    """Use a worker's thread count, on which the order of floating-point sums depends."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_search_routes_jobs_by_role_and_trains_concurrently(cluster, search_run):
    candidate_workers = get_event_workers(search_run, "candidate")
    assert get_event_workers(search_run, "probe", "finalist") == {cluster.target.worker_name}
    assert candidate_workers == get_worker_names(cluster.trainers)
    assert get_event_workers(search_run, "promotion", "trained") <= candidate_workers
    assert len({json.dumps(candidate.architecture) for candidate in search_run.candidates}) == 6
    assert search_run.winner.final and search_run.winner.score.error < 0.1
    assert any(
        later.elapsed_s - later.cost_s < earlier.elapsed_s - 0.1
        for earlier, later in pairwise(read_log(search_run, "candidate"))
    )


def test_trainers_receive_examples_once_and_no_test_images(
    cluster, search_run, color_dataset, genotype_path, tmp_path
):
    assert not cluster.target.list_artifacts()
    start = search_run.state.start
    label_files = list_received_files(cluster.trainers, "*.labels")
    label_counts = {path.stat().st_size // 8 for path in label_files}
    assert label_counts == {start.train_images, start.val_images}
    pixel_bytes = {path.stat().st_size for path in list_received_files(cluster.trainers, "*.rgb")}
    image_count = start.train_images + start.val_images
    assert pixel_bytes <= {3 * height * width * image_count for height, width in start.input_sizes}

    modified_at_ns = {
        path: path.stat().st_mtime_ns for path in list_received_files(cluster.trainers)
    }
    options = {"data": color_dataset, "epochs": 2, "quiet": True, "profile": "cpu"}
    remote = edgenas.train(
        genotype_path, cluster=cluster.address, out=tmp_path / "remote", **options
    )
    assert modified_at_ns == {path: path.stat().st_mtime_ns for path in modified_at_ns}
    local = edgenas.train(genotype_path, out=tmp_path / "local", **options)
    assert remote.winner.score.loss == pytest.approx(local.winner.score.loss, rel=0.02)


def test_remote_export_equals_local_export(cluster, search_run, tmp_path):
    options = {"precision": "int8", "quiet": True}
    remote = edgenas.export(search_run, out=tmp_path / "remote", **options)
    assert len(cluster.target.list_artifacts()) == 1
    local = edgenas.export(search_run, out=tmp_path / "local", cluster="none", **options)
    for key in ("test_confusion", "macs", "accuracy_by_precision"):
        assert remote.report[key] == local.report[key]
    assert (remote.path / "model.onnx").read_bytes() == (local.path / "model.onnx").read_bytes()


def test_trainers_receive_pretrained_weights(cluster, color_dataset, tiny_backbones, tmp_path):
    backbone = tiny_backbones[0]
    options = SEARCH_OPTIONS | {"space": f"timm:{backbone}", "evaluations": 2, "final_epochs": 0}
    edgenas.search(
        data=color_dataset, cluster=cluster.address, out=tmp_path, max_images=60, **options
    )
    received = {
        path.read_bytes() for path in list_received_files(cluster.trainers, "*.safetensors")
    }
    assert received == {Path(backbone.partition("=")[2]).read_bytes()}


def test_supernet_search_runs_on_a_trainer(cluster, color_dataset, tmp_path):
    options = {"algorithm": "darts", "cells": 1, "channels": 2, "epochs": 1, "final_epochs": 0}
    run = edgenas.search(
        data=color_dataset, cluster=cluster.address, out=tmp_path, quiet=True, **options
    )
    assert read_log(run, "searched")[0].worker in get_worker_names(cluster.trainers)
    assert read_log(run, "derived")[0].worker == cluster.target.worker_name


@pytest.mark.usefixtures("single_thread")
@pytest.mark.parametrize("fine_tune", [False, True], ids=["frozen", "fine_tuned"])
@pytest.mark.parametrize("source", ["run", "timm"])
def test_remote_captioner_training_equals_local_training(
    cluster, search_run, tiny_backbones, captions_path, tmp_path, source, fine_tune
):
    encoder = search_run if source == "run" else f"timm:{tiny_backbones[0]}"
    options = {"data": captions_path, "profile": "cpu", "decoder_size": 32, "epochs": 3}
    options |= {"fine_tune": fine_tune, "image_size": 64, "quiet": True}
    remote = edgenas.train_captioner(
        encoder, cluster=cluster.address, out=tmp_path / "remote", **options
    )
    local = edgenas.train_captioner(encoder, out=tmp_path / "local", **options)
    assert read_log(remote, "trained")[0].worker in get_worker_names(cluster.trainers)
    torch.testing.assert_close(
        load_winner_weights(remote), load_winner_weights(local), rtol=0, atol=0
    )
    assert remote.winner.score == local.winner.score


def test_remote_captioner_export_equals_local_export(cluster, search_run, captions_path, tmp_path):
    options = {"data": captions_path, "decoder_size": 32, "epochs": 20, "quiet": True}
    run = edgenas.train_captioner(
        search_run, cluster=cluster.address, out=tmp_path / "run", **options
    )
    artifact_count = len(cluster.target.list_artifacts())
    remote = edgenas.export(run, out=tmp_path / "remote", beam=2, quiet=True)
    assert len(cluster.target.list_artifacts()) == artifact_count + 1
    local = edgenas.export(run, out=tmp_path / "local", beam=2, cluster="none", quiet=True)
    assert remote.report["beam"] == 2
    for key in ("test_bleu", "test_images", "macs", "steps"):
        assert remote.report[key] == local.report[key]
    for name in ("encoder.onnx", "decoder.onnx", "words.txt"):
        assert (remote.path / name).read_bytes() == (local.path / name).read_bytes()


def test_loopback_cluster_listens_only_on_loopback(cluster):
    processes = [cluster.scheduler, *cluster.trainers, cluster.target]
    addresses = {
        socket_info.laddr.ip
        for process in processes
        for socket_info in psutil.Process(process.pid).net_connections()
        if socket_info.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}


def test_killed_coordinator_resumes_and_frees_its_workers(cluster, color_dataset, tmp_path):
    run_directory = tmp_path / "run"
    search = cluster.start_command(
        "coordinator", "search", "--cluster", cluster.address, "--data", color_dataset,
        "--out", run_directory, "--evaluations", 4, "--epochs", 4, "--final-epochs", 30,
    )  # fmt: skip
    wait_until(lambda: read_log(run_directory, "candidate"))
    search.kill()
    search.wait()
    candidates_before = read_log(run_directory, "candidate")
    resumed = edgenas.search(resume=run_directory, quiet=True)
    assert read_log(run_directory, "candidate")[: len(candidates_before)] == candidates_before
    assert len(resumed.candidates) == 4 and resumed.winner.final

    training = cluster.start_command("coordinator", "train", run_directory, "--epochs", 100_000)
    plans = wait_until(lambda: [plan for plan in read_log(run_directory, "plan") if plan.command])
    (trainer,) = (worker for worker in cluster.trainers if worker.worker_name == plans[-1].worker)
    training.kill()
    wait_until(lambda: psutil.Process(trainer.pid).cpu_percent(0.5) < 3, timeout_s=20)


def test_training_continues_from_checkpoint_after_worker_is_killed(
    start_cluster, color_dataset, genotype_path, tmp_path, capsys
):
    cluster, run_directory = start_cluster(), tmp_path / "run"
    workers = wait_for_workers(
        *[cluster.start_worker(name, "both", patch=slow_down_training) for name in "ab"]
    )
    options = {"data": color_dataset, "epochs": 30, "cluster": cluster.address, "quiet": True}
    with ThreadPoolExecutor() as pool:
        training = pool.submit(edgenas.train, genotype_path, out=run_directory, **options)
        checkpoint = wait_until(lambda: read_log(run_directory, "checkpoint")[1:])[0]
        killed, remaining = sorted(workers, key=lambda w: w.worker_name != checkpoint.worker)
        killed.kill()
        interrupted = training.result(120)
    assert f"The worker {killed.worker_name} was lost" in capsys.readouterr().err
    assert read_log(interrupted, "trained")[0].worker == remaining.worker_name
    steps = [event.position["steps"] for event in read_log(interrupted, "checkpoint")]
    epochs = [event.epoch for event in read_log(interrupted, "epoch")]
    assert steps == sorted(set(steps)) and epochs == sorted(set(epochs))
    uninterrupted = edgenas.train(genotype_path, out=tmp_path / "uninterrupted", **options)
    # The name of a weights file contains its checksum.
    assert interrupted.winner.weights == uninterrupted.winner.weights

    cluster.scheduler.kill()
    assert remaining.wait(60) == 1 and DISCONNECT_MESSAGE in remaining.read_stderr()


def test_search_pauses_without_target_and_fails_without_scheduler(
    start_cluster, color_dataset, tmp_path
):
    cluster, run_directory = start_cluster(), tmp_path / "run"
    _, target = wait_for_workers(
        cluster.start_worker("a", "train", patch=slow_down_training),
        cluster.start_worker("b", "measure"),
    )
    search = cluster.start_command(
        "coordinator", "search", "--cluster", cluster.address, "--data", color_dataset,
        "--out", run_directory, "--evaluations", 500, "--epochs", 1,
    )  # fmt: skip
    wait_until(lambda: read_log(run_directory, "candidate"))
    target.terminate()
    wait_until(lambda: "Paused, because no worker measures on CPU" in search.read_stderr())
    assert f"edgenas cluster worker {cluster.address} --role measure" in search.read_stderr()
    assert "Traceback" not in target.read_stderr()

    paused_at_s, last_event = time.monotonic(), read_log(run_directory)[-1]
    (new_target,) = wait_for_workers(cluster.start_worker("b", "measure"))

    def list_new_probes():
        probes = read_log(run_directory, "probe")
        return [probe for probe in probes if probe.worker == new_target.worker_name]

    counted_s = wait_until(list_new_probes)[0].elapsed_s - last_event.elapsed_s
    assert counted_s < 0.7 * (time.monotonic() - paused_at_s)

    cluster.scheduler.kill()
    assert search.wait(60) == 1
    stderr = search.read_stderr()
    assert DISCONNECT_MESSAGE in stderr and "search --resume" in stderr
    assert "Traceback" not in stderr + new_target.read_stderr()


def test_engines_are_built_only_in_the_selected_power_mode(
    start_cluster, tensorrt, color_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(probing, "_MAX_INITIAL_BUILDS", 4)
    cluster = start_cluster()

    def start_board(name, power_mode_id):
        root = write_tree(
            tmp_path / f"{name}-root", AGX_ORIN | {POWER_MODE_FILE: f"pmode:{power_mode_id}"}
        )
        patch_options = {"patch": simulate_board, "patch_arguments": (str(root),)}
        return cluster.start_worker(name, "measure", "auto", **patch_options)

    board_30w, board_maxn, workstation = wait_for_workers(
        start_board("30w", "0002"),
        start_board("maxn", "0000"),
        cluster.start_worker("workstation", "both"),
    )
    options = SEARCH_OPTIONS | {"profile": "jetson-agx", "evaluations": 3}
    options |= {"data": color_dataset, "cluster": cluster.address, "out": tmp_path / "run"}
    with pytest.raises(EdgenasError, match=r"MAXN.*MODE_30W.*--power-mode"):
        edgenas.search(**options)
    run = edgenas.search(power_mode="mode_30w", **options)
    assert get_event_workers(run, "probe", "finalist") == {board_30w.worker_name}
    assert get_event_workers(run, "candidate") == {workstation.worker_name}
    bundle = edgenas.export(run, trt=True, quiet=True)
    assert (bundle.report["runtime"], bundle.report["power_mode"]) == ("tensorrt", "MODE_30W")
    assert (bundle.path / "model.engine").exists() and not board_maxn.list_artifacts()

    write_tree(tmp_path / "30w-root", {POWER_MODE_FILE: "pmode:0000"})
    export = cluster.start_command("coordinator", "export", run.path, "--trt")
    assert board_30w.wait(60) == 1 and "is now MAXN" in board_30w.read_stderr()
    wait_until(lambda: "Paused, because no worker measures" in export.read_stderr())


def test_tls_cluster_accepts_only_its_own_certificate(
    start_cluster, color_dataset, genotype_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_S", 1)
    tls, other_tls = create_certificates(tmp_path / "tls"), create_certificates(tmp_path / "other")
    cluster = start_cluster(tls)
    (worker,) = wait_for_workers(cluster.start_worker("a", "both"))
    for wrong_tls in (None, other_tls):
        with pytest.raises(EdgenasError, match=r"The scheduler at .* rejected a connection"):
            list_workers(cluster.address, wrong_tls)

    # The next clients trust the cluster's certificate, so any rejection comes from the cluster.
    endpoint = parse_endpoint(cluster.address, tls)
    other_security = settings.create_security(parse_endpoint(cluster.address, other_tls))
    other_security.tls_ca_file = str(tls / "ca.pem")
    with pytest.raises(OSError):
        distributed.Client(endpoint.url, security=other_security, timeout=1)
    with distributed.Client(endpoint.url, security=settings.create_security(endpoint)) as client:
        addresses = [cluster.address, *client.scheduler_info()["workers"]]
    context_without_certificate = ssl.create_default_context(cafile=tls / "ca.pem")
    context_without_certificate.check_hostname = False
    for address in addresses:
        port = int(address.rpartition(":")[2])
        with (
            socket.create_connection(("127.0.0.1", port), 10) as tcp_socket,
            pytest.raises((ssl.SSLError, ConnectionError)),
        ):
            context_without_certificate.wrap_socket(tcp_socket, suppress_ragged_eofs=False).recv(1)

    options = {"data": color_dataset, "epochs": 1, "out": tmp_path / "run", "quiet": True}
    run = edgenas.train(genotype_path, cluster=cluster.address, tls=tls, **options)
    assert read_log(run, "candidate")[0].worker == worker.worker_name


def test_version_mismatch_is_rejected(cluster, color_dataset, tmp_path, monkeypatch):
    worker = cluster.start_worker(
        "old", "train", patch=override_version, patch_arguments=("0.0.1",)
    )
    monkeypatch.setattr(settings, "__version__", "9.9")
    expected = f"has edgenas {edgenas.__version__} .* this machine has edgenas 9.9"
    with pytest.raises(EdgenasError, match=expected):
        edgenas.search(cluster=cluster.address, data=color_dataset, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert worker.wait(60) == 1 and "this machine has edgenas 0.0.1" in worker.read_stderr()


def test_connection_and_option_errors_name_their_cause(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_S", 1)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # reserves a port on which nothing listens
        with pytest.raises(EdgenasError, match=r"No scheduler is listening.*--cluster none"):
            list_workers(f"localhost:{closed_socket.getsockname()[1]}")
    with pytest.raises(EdgenasError, match="rejected a connection with --tls"):
        list_workers(cluster.address, create_certificates(tmp_path / "tls"))
    with pytest.raises(EdgenasError, match="Cannot listen on"):
        run_scheduler(cluster.address)
    with pytest.raises(EdgenasError, match="--tls requires --cluster"):
        edgenas.search(tls=tmp_path)
    with pytest.raises(EdgenasError, match="--power-mode selects among"):
        edgenas.search(power_mode="MAXN")


def test_local_commands_do_not_import_dask(color_dataset, tmp_path):
    script = f"""
import sys, edgenas
edgenas.export(edgenas.search(data={str(color_dataset)!r}, out={str(tmp_path)!r}, **{QUICK_SEARCH}))
assert not {{"dask", "distributed", "cryptography"}} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

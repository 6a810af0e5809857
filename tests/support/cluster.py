"""A real scheduler and real workers, as processes that listen on loopback."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import edgenas
from edgenas.device.detection import detect_machine

_REPOSITORY_ROOT = Path(__file__).parents[2]
_RUN_CLI = "from edgenas.cli.main import run_as_process; run_as_process()"
_STEP_DELAY_S = 0.03


class CommandProcess(subprocess.Popen):
    """An edgenas command with its own cache and temporary directory, as on a separate machine.

    `patch` is a function of this module, which the process first calls with `patch_arguments`.
    """

    worker_name = None
    """Set by `wait_for_workers`."""

    def __init__(self, directory, arguments, patch=None, patch_arguments=()):
        directory.mkdir(exist_ok=True)
        self.directory, self._stderr_path = directory, directory / "stderr.txt"
        script = _RUN_CLI
        if patch:
            call = f"{patch.__name__}(*{patch_arguments!r})"
            script = f"from {__name__} import {patch.__name__}; {call}; {script}"
        variables = {"EDGENAS_CACHE": directory, "TMPDIR": directory, "OMP_NUM_THREADS": "1"}
        with self._stderr_path.open("w") as stderr:
            super().__init__(
                [sys.executable, "-c", script, *map(str, arguments)],
                cwd=_REPOSITORY_ROOT,
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )

    def read_stderr(self):
        return self._stderr_path.read_text()

    def list_artifacts(self):
        """Return the directory of each artifact that this worker has received."""
        from edgenas.execution.cluster.transport.tasks import ARTIFACT_CACHE_NAME  # imports Dask

        return sorted(filter(Path.is_dir, (self.directory / ARTIFACT_CACHE_NAME).glob("*")))


class Cluster:
    """Starts a scheduler on a free port. `stop` kills it and every process started since."""

    def __init__(self, directory, tls=None):
        self.directory, self.processes = directory, []
        self._tls_arguments = ("--tls", tls) if tls else ()
        self.scheduler = self.start_command(
            "scheduler", "cluster", "scheduler", "--listen", "localhost:0", *self._tls_arguments
        )
        line = self.scheduler.stdout.readline()
        assert line.startswith("Listening"), self.scheduler.read_stderr()
        self.address = line.split()[-1]

    def start_command(self, name, *arguments, **patch_options):
        """Start `edgenas *arguments` in the subdirectory `name`, and return its CommandProcess."""
        process = CommandProcess(self.directory / name, arguments, **patch_options)
        self.processes.append(process)
        return process

    def start_worker(self, name, role, profile="cpu", **patch_options):
        arguments = "cluster", "worker", self.address, "--role", role, "--profile", profile
        return self.start_command(name, *arguments, *self._tls_arguments, **patch_options)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.communicate()


def wait_for_workers(*workers):
    """Wait until `workers` have joined, set their `worker_name`, and return them."""
    for worker in workers:
        line = worker.stdout.readline()
        assert line.startswith("Joined"), worker.read_stderr()
        worker.worker_name = re.search(r" as (\S+):", line)[1]
    return workers


def wait_until(get_value, timeout_s=120):
    """Poll `get_value` and return its first truthy result."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := get_value()):
        assert time.monotonic() < deadline_s, f"The condition was still false after {timeout_s} s."
        time.sleep(0.02)
    return value


def slow_down_training():
    """Patch: make trainings slow enough to be interrupted, with frequent checkpoints."""
    from edgenas.training import trainer
    from edgenas.training.step.runner import StepRunner

    original_step = StepRunner.run_step

    def run_delayed_step(*arguments, **options):
        time.sleep(_STEP_DELAY_S)
        return original_step(*arguments, **options)

    trainer.CHECKPOINT_INTERVAL_S = 0.3
    StepRunner.run_step = run_delayed_step


def simulate_board(root):
    """Patch: detect the machine from the fake system files under `root`."""
    from edgenas.measurement.backends import subprocess_proxy

    detect_machine.__defaults__ = (Path(root),)
    subprocess_proxy._POLL_S = 0.005


def override_version(version):
    """Patch: report `version` as edgenas's."""
    edgenas.__version__ = version

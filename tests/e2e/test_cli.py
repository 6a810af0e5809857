"""The command line: its output, its errors and its handling of signals."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from edgenas import open_run
from edgenas.cli.main import main
from edgenas.device.detection import Machine
from tests.support.datasets import write_class_images
from tests.support.runs import read_events

MODULES_THAT_DETECT_THE_MACHINE = (
    "api.doctor",
    "api.measure",
    "workflows.export",
    "workflows.lifecycle",
    "workflows.resources",
)


class CommandResult(NamedTuple):
    status: int | str
    """The argument of `sys.exit`: an exit status, or an error message."""
    stdout: str


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command line in this process, in `tmp_path`, on a CPU machine."""
    monkeypatch.chdir(tmp_path)
    for module in MODULES_THAT_DETECT_THE_MACHINE:
        monkeypatch.setattr(f"edgenas.{module}.detect_machine", lambda: Machine("Some CPU"))

    def run_command_line(command_line):
        monkeypatch.setattr(sys, "argv", ["edgenas", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, capsys.readouterr().out)

    return run_command_line


def read_directory_tree(directory):
    """Return each path's content, or None for a directory. Lock files are excluded."""
    paths = (path for path in directory.rglob("*") if path.name != ".lock")
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("search --profile jetson-mega", "no profile 'jetson-mega'. Use one of cpu, cuda"),
        ("search --profile jetson-agx", "The profile that matches is cpu"),
        ("search --profile notes/broken.toml", "not valid TOML"),
        ("search --data missing", "'missing' does not exist"),
        ("search --data ''", "'' does not exist"),
        ("search --data notes", "contains no images"),
        ("search --data single", "only one class"),
        ("search --latency-budget -1", "--latency-budget"),
        ("search --latency-budget nan", "--latency-budget"),
        ("search --latency-budget fast", "'fast' is not in milliseconds"),
        ("search --latency-budget 0.00001", "the fastest in the space takes"),
        ("search --time soon", "'soon' is not a duration"),
        ("search --time 0s", "time"),
        ("search --evaluations 0", "evaluations"),
        ("search --max-images 3", "too few for 10 classes"),
        ("search --algorithm magic", "'ca-nas'"),
        ("search --precision int4", "--precision"),
        ("search --memory-budget lots", "'lots' is not an amount of memory"),
        ("search --memory-budget 2", "give a unit"),
        ("search --memory-budget 100MiB", "the memory budget (--memory-budget) is 100 MiB"),
        ("search old", "'old' needs an option before it"),
        ("search --resume notes", "not a run directory"),
        ("search --resume old --evaluations 9", "--evaluations cannot change on a resume"),
        ("search --resume old --seed 4", "the run has 0, not 4"),
        ("train old/genotype.json --resume", "The network cannot change"),
        ("search --resume old --out new", "no other --out"),
        ("export old --memory-budget 100MiB", "the memory budget (--memory-budget) is 100 MiB"),
        ("measure old/genotype.json --memory-budget 100MiB", "(--memory-budget) is 100 MiB"),
        ("search --out old", "already holds a run"),
        ("search --out notes", "not an empty directory"),
        ("export notes", "not a run directory"),
        ("export old --candidate 99", "no candidate 99"),
        ("export old --out notes", "not a bundle of this run"),
        ("export old --precision bf16", "--precision"),
        ("export old --max-batch 0", "--max-batch"),
        ("train old --out new", "--out applies to training a genotype file"),
        ("train notes/broken.toml", "not valid JSON"),
        ("predict notes single", "not a bundle"),
        ("measure missing.onnx", "does not exist"),
        ("measure notes/broken.onnx", "Cannot read"),
        ("measure old/genotype.json --image-size big", "--image-size takes"),
    ],
)
def test_invalid_command_prints_one_line_and_changes_no_file(
    run_cli, finished_run, tmp_path, command_line, message
):
    shutil.copytree(finished_run.path, tmp_path / "old")
    write_class_images(tmp_path / "single", 5, classes={"cat": (0, 0, 0)})
    (tmp_path / "notes").mkdir()
    for name in ("broken.toml", "broken.onnx"):
        (tmp_path / "notes" / name).write_text("[oops")
    original_tree = read_directory_tree(tmp_path)
    status, stdout = run_cli(command_line)
    assert message in status and "\n" not in status
    assert stdout == ""
    assert read_directory_tree(tmp_path) == original_tree


def test_export_fails_without_a_run(run_cli):
    assert "There is no run under" in run_cli("export").status


@pytest.mark.slow
def test_doctor_describes_the_machine_and_rejects_another_profile(run_cli):
    status, stdout = run_cli("doctor")
    assert status == 0 and "Some CPU" in stdout and "Ready" in stdout
    assert "does not match" in run_cli("doctor --profile cuda").status


@pytest.mark.slow
def test_train_continues_the_winner_of_the_latest_run(run_cli, finished_run, tmp_path):
    run_path = shutil.copytree(finished_run.path, tmp_path / "my run")
    status, stdout = run_cli("train --epochs 2 --batch-size 16")
    assert status == 0 and "Next: edgenas export 'my run'" in stdout
    previous_winner, winner = finished_run.winner, open_run(run_path).winner
    assert winner.id == previous_winner.id and winner.weights != previous_winner.weights
    assert winner.score.epochs == pytest.approx(previous_winner.score.epochs + 2, abs=0.1)
    assert winner.score.error < 0.1
    trained = read_events(run_path, "trained")[-1]
    assert (trained["command"], trained["parent"]) == (1, previous_winner.weights)
    assert trained["schedule"]["batch_size"] == 16
    assert [event["command"] for event in read_events(run_path, "finished")] == [0, 1]


@pytest.mark.slow
def test_measure_prints_json_for_a_genotype_file(run_cli, finished_run):
    genotype_path = shlex.quote(str(finished_run.path / "genotype.json"))
    measurement = json.loads(run_cli(f"measure {genotype_path} --classes 3 --json").stdout)
    assert measurement["macs"] == finished_run.winner.macs


@pytest.mark.slow
def test_report_quotes_the_run_in_the_next_command(run_cli, finished_run, tmp_path):
    shutil.copytree(finished_run.path, tmp_path / "my run")
    assert "Next: edgenas export 'my run'" in run_cli("report").stdout


@pytest.mark.slow
def test_report_renders_an_event_log_and_opens_it(run_cli, finished_run, tmp_path, monkeypatch):
    opened_urls = []
    monkeypatch.setattr("webbrowser.open", lambda url: opened_urls.append(url) or True)
    log_path = finished_run.path / "events.jsonl"
    assert run_cli(f"report {log_path} --open") == (0, "Report: events.report.html\n")
    assert opened_urls == [(tmp_path / "events.report.html").as_uri()]

    monkeypatch.setattr("webbrowser.open", lambda url: False)
    status, _ = run_cli(f"report {finished_run.path} --out 'a b.html' --open")
    assert "No browser was found" in status and (tmp_path / "a b.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["search", "--data", "missing"], ["export"]])
def test_help_and_option_errors_do_not_import_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "edgenas", *arguments]
    stderr = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr
    assert " typer\n" in stderr and " torch\n" not in stderr and "Traceback" not in stderr


SIGNAL_IN_FINALIZER_SCRIPT = """
import signal, sys, time
from edgenas.cli import main

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal(int(sys.argv[-1]))

@main.app.command()
def wait(signal_number: int):
    SignalOnDelete()
    time.sleep(10)

signal.signal(signal.SIGINT, signal.default_int_handler)
main.run_as_process()
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_in_a_finalizer_stops_the_command(signal_number):
    command = [sys.executable, "-c", SIGNAL_IN_FINALIZER_SCRIPT, "wait", str(signal_number.value)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 128 + signal_number and "Traceback" not in result.stderr

"""The Makefile on a Jetson, the container's launch script, and the camera example."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import edgenas
from edgenas.device.detection import detect_machine
from tests.support.hardware import AGX_ORIN, write_tree

ROOT = Path(__file__).parents[2]


def create_environment(directory, files):
    """Return environment variables that make the modules in `files` importable."""
    return os.environ | {"PYTHONPATH": str(write_tree(directory / "modules", files))}


@pytest.mark.parametrize("cuda", ["no torch", None, "12.6"])
def test_make_demo_on_jetson_pins_torch_or_exits_before_pip(tmp_path, cuda):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    tools = {"pip": "echo ran pip $*", "edgenas": "echo ran edgenas $*"}
    tools["python"] = f'exec {sys.executable} -S "$@"'  # -S hides site-packages
    write_tree(tmp_path / ".venv/bin", {name: f"#!/bin/sh\n{text}" for name, text in tools.items()})
    for path in (tmp_path / ".venv/bin").iterdir():
        path.chmod(0o755)
    torch_files = {
        "torch/__init__.py": "raise ImportError('libcuda.so.1')",
        "torch/version.py": f"__version__, cuda = '2.8.0', {cuda!r}",
        "torch-2.8.0.dist-info/METADATA": "Name: torch\nVersion: 2.8.0",
        "torchvision-0.23.0.dist-info/METADATA": "Name: torchvision\nVersion: 0.23.0",
    }
    environment = create_environment(tmp_path, {} if cuda == "no torch" else torch_files) | {
        "MAKEFLAGS": ""
    }
    result = subprocess.run(
        ["make", "demo", "JETSON=yes", "VENV=.venv"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    if cuda == "12.6":
        assert "ran pip install --quiet --constraint .venv/constraints.txt" in result.stdout
        assert "--trt" in result.stdout and "--profile cpu" not in result.stdout
        constraints = (tmp_path / ".venv/constraints.txt").read_text()
        assert constraints == "torch==2.8.0\ntorchvision==0.23.0\nnumpy<2\n"
    else:
        assert result.returncode and "ran" not in result.stdout and "JetPack 6.1" in result.stderr
        assert not (tmp_path / ".venv/constraints.txt").exists()


def test_run_container_mounts_device_tree_data_and_output(tmp_path):
    host, work_directory = write_tree(tmp_path / "host", AGX_ORIN), tmp_path / "work_directory"
    data, out = tmp_path / 'my "photos", 2', tmp_path / "elsewhere/run"
    write_tree(tmp_path, {"bin/docker": '#!/bin/sh\nprintf "%s\\n" "$@"', f"{data.name}/a": ""})
    (tmp_path / "bin/docker").chmod(0o755)
    work_directory.mkdir()
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    command = [
        "search",
        "--data",
        str(data),
        f"--out={out}",
        "--profile",
        str(tmp_path / "bin/docker"),
    ]
    arguments = subprocess.check_output(
        [ROOT / "deploy/run-container.sh", *command],
        cwd=work_directory,
        env=environment | {"EDGENAS_HOST_ROOT": str(host)},
        text=True,
    ).splitlines()
    assert arguments[-7:] == ["edgenas:jetpack6", *command]
    assert "--runtime nvidia --shm-size" in " ".join(arguments)
    mounts = list(
        csv.reader(argument for argument in arguments if argument.startswith("type=bind"))
    )
    for path, flags in ((data, ["readonly"]), (out, []), (work_directory, []), (command[-1], [])):
        assert ["type=bind", f"source={path}", f"target={path}", *flags] in mounts

    for _, source, target, *_ in (mount for mount in mounts if str(host) in mount[1]):
        container_path = tmp_path / "container" / target.removeprefix("target=/")
        container_path.parent.mkdir(parents=True, exist_ok=True)
        container_path.symlink_to(source.removeprefix("source="))
    machine = detect_machine(tmp_path / "container")
    assert (machine.jetpack, machine.compatible) == ("6.2", detect_machine(host).compatible)


@pytest.mark.slow
def test_camera_example_prints_predicted_class(finished_run, tmp_path):
    bundle = edgenas.export(finished_run, out=tmp_path / "bundle", quiet=True)
    fake_opencv = """import numpy
class VideoCapture:
    def __init__(self, source): self.frames = [None, numpy.full((48, 64, 3), (40, 40, 200), "B")]
    def read(self): return True, self.frames.pop()
    def release(self): pass"""
    command = [sys.executable, ROOT / "deploy/camera.py", bundle.path]
    output = subprocess.check_output(
        command, env=create_environment(tmp_path, {"cv2.py": fake_opencv}), text=True
    )
    assert output.split("\t")[0] == "red"

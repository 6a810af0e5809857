"""Fixtures and hardware markers for the whole suite."""

import os

import pytest
import torch
from hypothesis import settings

import edgenas
from edgenas.device.detection import detect_machine
from tests.support.datasets import write_class_images
from tests.support.hardware import TensorRTDouble
from tests.support.networks import save_random_backbone
from tests.support.runs import QUICK_SEARCH

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("jetson") and not detect_machine().is_jetson:
        pytest.skip("needs a Jetson")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Replace the user's cache directory, in subprocesses too."""
    os.environ["EDGENAS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def tensorrt(tmp_path_factory, monkeypatch):
    """Test doubles of TensorRT and the CUDA driver."""
    double = TensorRTDouble(tmp_path_factory.mktemp("tensorrt"), monkeypatch)
    yield double
    double.unload()


@pytest.fixture(scope="session")
def tiny_backbones(tmp_path_factory):
    """The NAME=PATH values, for --space timm, of two small backbones with random weights."""
    directory = tmp_path_factory.mktemp("weights")
    names = ("test_resnet", "test_efficientnet")
    return [save_random_backbone(name, directory)[1] for name in names]


@pytest.fixture(scope="session")
def color_dataset(tmp_path_factory):
    """A directory of three classes that any network can separate, with 80 images each."""
    return write_class_images(tmp_path_factory.mktemp("data") / "colors", per_class=80)


@pytest.fixture(scope="session")
def finished_run(color_dataset, tmp_path_factory):
    """A finished search on `color_dataset`. Tests share it, so copy it before modifying it."""
    run_path = tmp_path_factory.mktemp("runs") / "run"
    return edgenas.search(data=color_dataset, out=run_path, **QUICK_SEARCH)

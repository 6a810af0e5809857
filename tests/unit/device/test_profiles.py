"""Loading, validation and selection of profiles."""

import pytest

from edgenas import EdgenasError
from edgenas.device import detection
from edgenas.device.detection import Machine, detect_machine
from edgenas.device.profiles import list_builtin_profiles, load_profile, select_profile
from edgenas.measurement.factory import create_backend
from edgenas.report.console import ConsoleProgress

LAPTOP = Machine(cpu="Some CPU")


def create_jetson(root, model, *compatible):
    (root / "proc/device-tree").mkdir(parents=True)
    (root / "proc/device-tree/model").write_text(model + "\0")
    (root / "proc/device-tree/compatible").write_text("".join(f"nvidia,{c}\0" for c in compatible))
    return detect_machine(root)


def test_builtin_profiles_are_valid():
    names = {load_profile(name).name for name in list_builtin_profiles()}
    assert names == {
        "cpu",
        "cuda",
        "cuda-torch",
        "jetson-agx",
        "jetson-orin-nx",
        "jetson-orin-nano",
        "jetson-thor",
    }


@pytest.mark.parametrize(
    ("model", "compatible", "expected"),
    [
        ("NVIDIA Jetson AGX Orin Developer Kit", ["p3701-0000", "tegra234"], "jetson-agx"),
        (
            "Jetson Orin Nano Developer Kit Super",
            ["p3767-0005-super", "tegra234"],
            "jetson-orin-nano",
        ),
        # An Orin NX module in the Orin Nano's carrier board.
        ("Jetson Orin Nano Developer Kit", ["p3768-0000+p3767-0000", "tegra234"], "jetson-orin-nx"),
        ("NVIDIA Jetson AGX Thor Developer Kit", ["tegra264"], "jetson-thor"),
    ],
)
def test_auto_selects_jetson_module(tmp_path, model, compatible, expected):
    assert select_profile("auto", create_jetson(tmp_path, model, *compatible)).name == expected


def test_auto_selects_cpu_or_cuda():
    assert select_profile("auto", LAPTOP).name == "cpu"
    for has_tensorrt, name in [(True, "cuda"), (False, "cuda-torch")]:
        machine = Machine(cpu="Some CPU", gpu="Some GPU", has_tensorrt=has_tensorrt)
        assert select_profile("auto", machine).name == name


def test_auto_rejects_jetson_without_device_tree(tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "_get_gpu_name", lambda: "Orin (nvgpu)")
    (tmp_path / "proc/sys/kernel").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/osrelease").write_text("5.15.148-tegra\n")
    with pytest.raises(EdgenasError, match="device tree is not visible"):
        select_profile("auto", detect_machine(tmp_path))


def test_mismatch_error_names_matching_profile(tmp_path):
    with pytest.raises(EdgenasError, match=r"matches is cpu\."):
        select_profile("jetson-agx", LAPTOP)
    with pytest.raises(EdgenasError, match="matches is jetson-orin-nano"):
        select_profile("jetson-agx", create_jetson(tmp_path, "Orin Nano", "p3767-0003", "tegra234"))


def test_profile_description_does_not_affect_reported_device(tmp_path):
    (tmp_path / "jetson-mine.toml").write_text('extends = "cpu"\ndescription = "Jetson AGX Orin"')
    profile = select_profile(tmp_path / "jetson-mine.toml", LAPTOP)
    assert (
        create_backend(profile.latency, LAPTOP, ConsoleProgress(quiet=True)).conditions.device
        == "CPU: Some CPU"
    )


def test_tensorrt_profile_fails_without_tensorrt():
    if detect_machine().has_tensorrt:
        pytest.skip("TensorRT is installed")
    with pytest.raises(EdgenasError, match="TensorRT cannot be imported"):
        create_backend(load_profile("jetson-agx").latency, LAPTOP, ConsoleProgress(quiet=True))


def test_load_profile_resolves_extends(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "cpu"\n[latency]\nthreads = 2')
    (tmp_path / "mine.toml").write_bytes(
        b'\xef\xbb\xbfextends = "base.toml"\r\n[search]\r\ntime = "1h"\r\n'
    )
    profile = load_profile(tmp_path / "mine.toml")
    assert (profile.latency.threads, profile.search.time) == (2, 3600)
    assert profile.training == load_profile("cpu").training


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends = cpu", "not valid TOML.*line 1"),
        ('extends = "cpu"\n[latency]\nthreds = 2', "latency.threds: there is no such setting"),
        ('extends = "cpu"\n[training]\nbatch_size = 0', "training.batch_size"),
        ('extends = "cpu"\n[latency]\nprecision = "int4"', "latency.precision"),
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "gpu"', "no profile 'gpu'"),
        ("", "extends = "),
        pytest.param("#" * 2**21, "too large", id="huge"),
    ],
)
def test_load_profile_explains_invalid_file(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(EdgenasError, match=message):
        load_profile(tmp_path / "bad.toml")

"""The smoke test: search, export and predict with the installed command, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build_wheel(output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
    subprocess.run(command, cwd=ROOT, check=True)
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def create_git_snapshot(repository):
    """Commit the working tree's unignored files to a new `repository`, and return its pip URL."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():  # the index also lists deleted files
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    # The user's configuration may have hooks, signing or ignore rules, and may lack an identity.
    environment = create_environment() | {"GIT_CONFIG_GLOBAL": os.devnull}
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "--force", "."], ["commit", "-q", "-m", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=repository, env=environment, check=True)
    return f"git+{repository.as_uri()}"


def create_environment():
    """Return the environment variables, without those that can refer to the checkout."""
    return {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONPATH" and not name.startswith("GIT_")
    }


def install_package(requirement, venv_directory):
    """Install into a new venv that reuses this one's dependencies. Returns the command's path."""
    venv.create(venv_directory)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [venv_directory / "bin/python", "-m", "pip", "install", "--quiet", "--no-index"]
    command += ["--no-deps", "--no-build-isolation", "--ignore-installed", requirement]
    subprocess.run(command, env=create_environment(), check=True)
    assert (site_packages / "edgenas/device/builtin_profiles/cpu.toml").is_file()
    return venv_directory / "bin/edgenas"


@pytest.mark.slow
@pytest.mark.parametrize("create_package", [build_wheel, create_git_snapshot], ids=["wheel", "git"])
def test_installed_command_searches_exports_and_predicts(create_package, tmp_path):
    executable = install_package(create_package(tmp_path / "package"), tmp_path / "env")

    def run_command(*arguments):
        return subprocess.check_output(
            [executable, *arguments], cwd=tmp_path, env=create_environment(), text=True
        )

    options = ["--profile", "cpu", "--latency-budget", "0.2", "--evaluations", "3"]
    assert "Front" in run_command("search", *options, "--epochs", "1", "--final-epochs", "3")
    assert "Test accuracy" in run_command("export", "--out", "bundle")
    assert json.loads((tmp_path / "bundle/report.json").read_text())["test_accuracy"] > 0.6
    output = run_command("predict", "bundle", ROOT / "examples", "--json")
    predictions = [json.loads(line) for line in output.splitlines()]
    assert [set(prediction) for prediction in predictions] == [{"path", "label", "score"}] * 3
    is_correct = [
        Path(prediction["path"]).stem == prediction["label"] for prediction in predictions
    ]
    assert sum(is_correct) >= 2

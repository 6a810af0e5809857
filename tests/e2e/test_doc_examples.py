"""Runs the examples in the user docs as they are written, on small synthetic files.

The harness caps the candidates, epochs, network sizes and timing rounds. A command that needs a
Jetson, a cluster or a download is only parsed. `pytest -rP` lists the outcome of each command, and
EDGENAS_DOCS_ROOT selects the docs of another checkout, such as a release.
"""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import webbrowser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer

import edgenas
from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.cli.main import app
from edgenas.core.options import validate_options
from edgenas.device.profiles import load_profile
from edgenas.measurement import timing
from edgenas.runner.errors import TensorRTUnavailableError
from edgenas.workflows.settings import SearchSettings
from tests.support.datasets import write_class_images
from tests.support.networks import save_random_backbone

REPOSITORY = Path(__file__).parents[2]
DOCS_ROOT = Path(os.environ.get("EDGENAS_DOCS_ROOT", REPOSITORY)).resolve()
PAGES = [DOCS_ROOT / "README.md", *sorted((DOCS_ROOT / "docs").glob("*.md"))]
USER_PAGES = [page for page in PAGES if page.name not in ("architecture.md", "benchmarks.md")]
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INSTALLATION_PROGRAMS = ("source", "sudo", "pip", "pip3")

CA_NAS_CAPS = {"evaluations": 2, "epochs": 1, "final_epochs": 1}
CELL_CAPS = {"cells": 3, "channels": 2}
MAX_IMAGES = 60


class Example(NamedTuple):
    location: str
    language: str
    text: str


def list_examples(language):
    examples = []
    for page in USER_PAGES:
        text = page.read_text(encoding="utf-8")
        for block in FENCED_BLOCK.finditer(text):
            line_number = text.count("\n", 0, block.start()) + 1
            examples.append(Example(f"{page.name}:{line_number}", *block.groups()))
    # A block without a language shows a data layout, and has nothing to run.
    assert {example.language for example in examples} - {""} == {"sh", "python", "toml"}
    return [
        pytest.param(example, id=example.location)
        for example in examples
        if example.language == language
    ]


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def short_protocols(tmp_path_factory):
    """Shorten the timings and the supernet's schedule, which no option limits."""
    config = dataclasses.replace(timing.QUICK, min_rounds=2, max_rounds=2, rounds_per_load=2)
    ecopronas = SUPERNET_CONFIGS["ecopronas"].model_copy(update={"epochs": 1})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(timing, "QUICK", config)
        monkeypatch.setattr(timing, "CAREFUL", config)
        monkeypatch.setitem(SUPERNET_CONFIGS, "ecopronas", ecopronas)
        # Other tests must not find these imprecise latencies in the cache.
        monkeypatch.setenv("EDGENAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def template_directory(short_protocols, tmp_path_factory):
    """The files that the examples name: images, captions, two runs and a bundle."""
    root = tmp_path_factory.mktemp("examples")
    photos = write_class_images(root / "photos", per_class=16)
    for name in ("cifar10", "flickr8k", "directory", "folder"):
        shutil.copytree(photos, root / name)
    shutil.copy(photos / "red/0.png", root / "photo.jpg")
    shutil.copytree(DOCS_ROOT / "examples", root / "examples")
    captions = [
        f"{path.relative_to(photos)}#0\tA {path.parent.name} square .\n"
        for path in sorted(photos.glob("*/*.png"))
    ]
    (root / "flickr8k/captions.txt").write_text("".join(captions))

    options = {"profile": "cpu", "epochs": 1, "quiet": True}
    run = edgenas.search(
        data=photos, out=root / "runs/first", evaluations=4, final_epochs=1, **options
    )
    shutil.copytree(edgenas.export(run, quiet=True), root / "BUNDLE")
    edgenas.train_captioner(
        run, data=root / "flickr8k/captions.txt", out=root / "runs/captions", **options
    )
    return root


@pytest.fixture
def workspace(example, template_directory, tmp_path, monkeypatch):
    """Enter a copy of the template, and cap the work of the functions that train."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    if "caption" not in example.text:  # so that the latest run is a classifier's
        shutil.rmtree(tmp_path / "runs/captions")
    if "model.safetensors" in example.text:
        save_random_backbone("resnet18", tmp_path)
        (tmp_path / "resnet18.safetensors").rename(tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(webbrowser, "open", lambda url: True)
    for name, get_caps in (
        ("search", get_search_caps),
        ("train", get_training_caps),
        ("train_captioner", lambda options: {"epochs": 1}),
    ):
        monkeypatch.setattr(edgenas, name, apply_caps(getattr(edgenas, name), get_caps))


def apply_caps(function, get_caps):
    def call_with_caps(*arguments, **options):
        caps = {} if options.get("resume") else get_caps(options)
        return function(*arguments, **options | caps)

    return call_with_caps


def get_search_caps(options):
    caps = CA_NAS_CAPS | {"max_images": MAX_IMAGES}
    if options.get("algorithm"):
        return caps | CELL_CAPS | {"evaluations": None}
    if str(options.get("space")).startswith("timm"):
        return caps | {"evaluations": 1}
    return caps | CELL_CAPS if options.get("space") == "darts" else caps


def get_training_caps(options):
    caps = {"epochs": 1}
    if str(options.get("source")).endswith((".json", ".txt")):
        caps["max_images"] = MAX_IMAGES
    return caps | CELL_CAPS if options.get("preset") else caps


def resolve_command(arguments):
    """Return the CLI's command for `arguments`, its full name, and the remaining arguments."""
    command, names = typer.main.get_command(app), []
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        command = command.commands[name]
        names.append(name)
    return command, " ".join(names), arguments


def parse_command(arguments):
    """Return the command's name and options. Raises if the CLI or the search rejects them."""
    command, name, arguments = resolve_command(arguments)
    options = command.make_context(name, arguments).params
    if options.get("profile") not in (None, "auto"):
        load_profile(options["profile"])
    if name == "search":
        settings = {field: options[field] for field in SearchSettings.model_fields}
        validate_options(SearchSettings, **settings).apply_preset().require_consistent()
    return name, options


def find_missing_requirement(name, options):
    """Return what the command needs and the harness lacks, or None if it can run."""
    if options.get("cluster") or name in ("cluster scheduler", "cluster worker", "cluster status"):
        return "a cluster"
    if str(options.get("profile")).startswith("jetson"):
        return "a Jetson"
    if options.get("space", "").startswith("timm") and "=" not in options["space"]:
        return "a download"
    if name == "search" and options["preset"]:
        return "a GPU for the preset's final network, whose size no option caps"
    return None


def run_command(arguments, name, options):
    """Run an edgenas command, and return its outcome."""
    if options.get("out") and Path(options["out"]).is_dir():  # the example creates this run
        shutil.rmtree(options["out"])
    if name == "search" and options["memory_budget"]:
        # The budget covers the whole process, and earlier tests have grown this one.
        caps = [f"--{key.replace('_', '-')}={value}" for key, value in CA_NAS_CAPS.items()]
        subprocess.run([sys.executable, "-m", "edgenas", *arguments, *caps], check=True)
        return "executed"
    try:
        assert not app(arguments, prog_name="edgenas", standalone_mode=False)
    except TensorRTUnavailableError as error:
        assert "The bundle is written, but has no engine" in str(error)
        return "executed up to the engine, which needs TensorRT"
    return "executed"


def check_line(words, follows_parsed_command):
    """Run or parse one line of a shell example, and return its outcome."""
    program, *arguments = words
    if program in INSTALLATION_PROGRAMS:
        return "skipped, since it installs or activates packages"
    if program == "make":
        assert f"\n{arguments[0]}:" in (REPOSITORY / "Makefile").read_text()
        return "parsed, since it installs packages"
    if program == "python3":
        subprocess.run([sys.executable, *arguments], check=True)
        return "executed"
    assert program in ("edgenas", "deploy/run-container.sh")
    name, options = parse_command(arguments)
    if program != "edgenas":
        return "parsed, since it needs a Jetson"
    if requirement := find_missing_requirement(name, options):
        return f"parsed, since it needs {requirement}"
    if name == "export" and follows_parsed_command:
        return "parsed, since it needs the previous command's run"
    return run_command(arguments, name, options)


@pytest.mark.slow
@pytest.mark.parametrize("example", list_examples("sh"))
def test_shell_example_runs(example, workspace):
    outcome = ""
    for line in example.text.splitlines():
        run_path = "runs/captions" if "edgenas caption" in line else "runs/first"
        words = shlex.split(re.sub(r"\bRUN\b", run_path, line).removesuffix("&"), comments=True)
        if words:
            outcome = check_line(words, follows_parsed_command=outcome.startswith("parsed"))
            print(f"[{example.location}] {shlex.join(words)}: {outcome}")


@pytest.mark.slow
@pytest.mark.parametrize("example", list_examples("python"))
def test_python_example_runs(example, workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    frame = np.zeros((48, 64, 3), np.uint8)
    namespace = {"edgenas": edgenas, "frame": frame, "frames": [frame, frame]}
    try:
        exec(compile(example.text, example.location, "exec"), namespace)
    finally:
        for name in [name for name in sys.modules if name.startswith("edgenas_runner")]:
            del sys.modules[name]
        sys.path_importer_cache.pop("BUNDLE", None)


@pytest.mark.parametrize("example", list_examples("toml"))
def test_profile_example_loads(example, tmp_path):
    path = tmp_path / "example.toml"
    path.write_text(example.text)
    assert load_profile(path).name == "example"


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_inline_commands_name_existing_options(page):
    for text in re.findall(r"`edgenas ([^`]+)`", read_prose(page)):
        command, _, arguments = resolve_command(text.split())
        known_options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in arguments if word.startswith("--")} <= known_options, text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)$", read_prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in anchors, link

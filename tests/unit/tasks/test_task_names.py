"""Shared code must work for any task, so it names none."""

import re
from pathlib import Path

import pytest

import edgenas
from edgenas.tasks import registry

PACKAGE_DIRECTORY = Path(edgenas.__file__).parent
SOURCE_SUFFIXES = (".py", ".html", ".js", ".css", ".toml")
EXEMPT_PREFIXES = (
    *(f"tasks/{name}/" for name in registry.TASKS),
    "tasks/registry.py",
    "runner/predictors/",
    "runner/registry.py",
    "api/",
    "cli/",
    "__init__.py",
)
# In lower case, "classifier" is the last layer of a pretrained network, and not a task.
TASK_NAME = re.compile("|".join(["Classifier", f"(?i:caption|bleu|{'|'.join(registry.TASKS)})"]))
CAPTION_ELEMENT = re.compile(r"figcaption|</?caption\b|\bcaption \{|caption-side")


def has_task_name(line):
    return bool(TASK_NAME.search(CAPTION_ELEMENT.sub("", line)))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('if spec.name == "classification":', True),
        ("from .predictors import Classifier", True),
        ("<h2>Captions</h2>", True),
        ("event.val_bleu4", True),
        ('<caption class="note">Weights</caption><figcaption>', False),
    ],
)
def test_has_task_name_ignores_only_html_elements(line, expected):
    assert has_task_name(line) == expected


def test_shared_modules_and_templates_name_no_task():
    names = [
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in sorted(PACKAGE_DIRECTORY.rglob("*"))
        if path.suffix in SOURCE_SUFFIXES
    ]
    shared_names = [name for name in names if not name.startswith(EXEMPT_PREFIXES)]
    assert {"tasks/spec.py", "runner/__init__.py", "report/html/assets/page.html"} <= {
        *shared_names
    }
    matches = [
        f"{name}:{number}: {line.strip()}"
        for name in shared_names
        for number, line in enumerate((PACKAGE_DIRECTORY / name).read_text("utf-8").splitlines(), 1)
        if has_task_name(line)
    ]
    assert not matches, "\n".join(matches)

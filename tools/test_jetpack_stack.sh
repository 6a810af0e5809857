#!/usr/bin/env bash
# Runs the tests on JetPack 6.1's Python stack, and checks that everything resolves for aarch64.
#
#   PYTHON=python3.10 tools/test_jetpack_stack.sh [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv-jetpack}
stack=("torch==2.5.*" "numpy==1.26.*")
"${PYTHON:-python3.10}" -m venv "$venv"
"$venv/bin/python" -c "import sys; assert sys.version_info[:2] == (3, 10), 'PYTHON must be Python 3.10'"
"$venv/bin/pip" install --quiet --upgrade pip
"$venv/bin/pip" install --quiet -e ".[dev]" "${stack[@]}"

# Wheels only, for Ubuntu 22.04's glibc and older. torch is excluded: a board has its own build.
platforms=(--platform manylinux2014_aarch64)
for glibc in $(seq 17 35); do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
"$venv/bin/python" - >"$venv/requirements.txt" <<'PYTHON'
import tomli
with open("pyproject.toml", "rb") as file:
    project = tomli.load(file)["project"]
requirements = project["dependencies"] + project["optional-dependencies"]["cluster"]
print(*(line for line in requirements if not line.startswith("torch")), "numpy==1.26.*", sep="\n")
PYTHON
"$venv/bin/pip" install --dry-run --ignore-installed --only-binary :all: --target "$venv/aarch64" \
    "${platforms[@]}" --requirement "$venv/requirements.txt" | tail -n 1

"$venv/bin/pytest" "$@"

"""List the API of each TensorRT release's Python bindings. Tests check edgenas against the list.

Usage: python3.10 tools/list_tensorrt_names.py > tests/support/doubles/tensorrt_names.json

Needs gcc and binutils, and downloads 550 MB. TensorRT 8.5 has no wheel for a later Python. Only
the bindings are loaded: stub libraries replace TensorRT's native libraries, which need a GPU.
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

WHEELS = {
    "8.5.2.2": "tensorrt",
    "8.6.1": "tensorrt-bindings",
    "10.3.0": "tensorrt-cu12-bindings",
    "10.13.3.9": "tensorrt-cu12-bindings",
    "11.4.0.106": "tensorrt-cu12-bindings",
}
CLASSES = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "ILogger",
    "ILogger.Severity",
    "INetworkDefinition",
    "IOptimizationProfile",
    "ITensor",
    "ITimingCache",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "Runtime",
    "TensorIOMode",
]


def describe_bindings(library):
    """Return, for each class, its enum values or its members with their parameter names."""
    undefined_symbols = re.findall(r" U (?!_?Py)([^@\n]*)\n", _run_command("nm", "-Du", library))
    Path("empty.c").write_text(
        "".join(f"void {symbol}(void) {{}}\n" for symbol in undefined_symbols)
    )
    for name in re.findall(r"\[(libnv.*|libcu.*)\]", _run_command("readelf", "-d", library)):
        _run_command("gcc", "-shared", "empty.c", f"-Wl,-soname,{name}", "-o", name)
        ctypes.CDLL(f"./{name}")
    sys.path.insert(0, str(Path(library).parent))
    bindings = importlib.import_module("tensorrt")
    listing = {}
    for path in CLASSES:
        binding_class = bindings
        for part in path.split("."):
            binding_class = getattr(binding_class, part)
        if hasattr(binding_class, "__members__"):
            listing[path] = {name: int(value) for name, value in binding_class.__members__.items()}
        else:
            names = (n for n in dir(binding_class) if not n.startswith("_") or n == "__init__")
            listing[path] = {
                name: _format_parameters(getattr(binding_class, name)) for name in names
            }
    return listing


def _format_parameters(member):
    """Return the first overload's parameters (optional ones end in =), or None for a non-method."""
    signature = re.search(r"\w+\(self: [\w.]+(.*)\) ->", member.__doc__ or "")
    if isinstance(member, property | type) or not signature:
        return None
    parts = re.findall(r", (\w+): ((?:(?!, \w+: ).)*)", signature[1])
    return " ".join(f"{name}=" if " = " in annotation else name for name, annotation in parts)


def _run_command(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def main():
    lines = []
    for version, package in WHEELS.items():
        with tempfile.TemporaryDirectory() as work_directory:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work_directory]
            _run_command(*pip, f"{package}=={version}")
            with zipfile.ZipFile(next(Path(work_directory).glob("*.whl"))) as wheel:
                member = next(name for name in wheel.namelist() if name.endswith("/tensorrt.so"))
                library = wheel.extract(member, work_directory)
            # Two releases cannot share a process.
            listing = _run_command(
                sys.executable, Path(__file__).resolve(), library, cwd=work_directory
            )
        rows = (f'  "{k}": {json.dumps(v)}' for k, v in json.loads(listing).items())
        lines.append(f'"{version}": {{\n' + ",\n".join(rows) + "\n}")
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(describe_bindings(sys.argv[1])))
    else:
        main()

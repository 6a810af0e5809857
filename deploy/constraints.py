"""On a Jetson, print pip constraints that pin the installed torch, NumPy and TensorRT.

Exits with an error if there is no CUDA build of torch, because pip would then install a build that
cannot use the GPU. This script does not use the GPU.
"""

import importlib.metadata
import importlib.util
import runpy
import sys
from pathlib import Path

MISSING_TORCH_MESSAGE = """\
This Python has no CUDA build of torch{detail}, and the build that pip would select cannot use a
Jetson's GPU. Install the build for your JetPack (`cat /etc/nv_tegra_release`), then try again.

  JetPack 6.1 and 6.2 (R36.4, R36.5):
    pip3 install --index-url https://pypi.jetson-ai-lab.io/jp6/cu126 \\
        torch==2.8.0 torchvision==0.23.0
  JetPack 7 (R38, R39), into the venv that `make` created:
    .venv/bin/pip install --index-url https://download.pytorch.org/whl/cu130 torch torchvision
  Or use the container, which includes torch: deploy/run-container.sh"""


def get_installed_version(package):
    """Return the version of `package`, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def main():
    if sys.version_info < (3, 10):
        sys.exit("Searching needs JetPack 6 or later. On JetPack 5, use a bundle's run.py.")
    torch_spec = importlib.util.find_spec("torch")
    if torch_spec is None or torch_spec.origin is None:
        sys.exit(MISSING_TORCH_MESSAGE.format(detail=""))
    # Importing torch itself may need the GPU's driver, which an image lacks while it is built.
    build_info = runpy.run_path(str(Path(torch_spec.origin).with_name("version.py")))
    if build_info["cuda"] is None:
        sys.exit(
            MISSING_TORCH_MESSAGE.format(detail=f" ({build_info['__version__']} is a CPU build)")
        )
    if not get_installed_version("torchvision"):
        # PyPI's torchvision is incompatible with the board's torch.
        sys.exit(MISSING_TORCH_MESSAGE.format(detail=" with a matching torchvision"))
    for package in ("torch", "torchvision", "tensorrt"):
        if version := get_installed_version(package):
            print(f"{package}=={version}")
    numpy_version = get_installed_version("numpy") or "1.0"
    # Ubuntu 22.04's NumPy is too old, and JetPack 6's torch was built for NumPy 1.
    is_too_old = tuple(map(int, numpy_version.split(".")[:2])) < (1, 23)
    print("numpy<2" if is_too_old else f"numpy=={numpy_version}")


if __name__ == "__main__":
    main()

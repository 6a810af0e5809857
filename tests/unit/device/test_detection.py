"""Hardware detection."""

import pytest

from edgenas import EdgenasError
from edgenas.device.detection import detect_machine
from edgenas.device.profiles import select_profile
from tests.support.hardware import (
    AGX_ORIN,
    write_tree,
)


@pytest.mark.parametrize(
    ("release", "jetpack"),
    [("35 (release), REVISION: 6.1", "5.1"), ("36 (release), REVISION: 4.0", "6.1"),
     ("36 (release), REVISION: 5.2", "6.2"), ("39 (release), REVISION: 2.1", "7.2"),
     ("41 (release), REVISION: 1.0", None)],
)  # fmt: skip
def test_jetpack_version_is_detected_and_must_be_at_least_6(tmp_path, release, jetpack):
    machine = detect_machine(
        write_tree(tmp_path, AGX_ORIN | {"etc/nv_tegra_release": f"# R{release}"})
    )
    assert machine.jetpack == jetpack
    if jetpack == "5.1":
        with pytest.raises(EdgenasError, match="needs JetPack 6"):
            select_profile("jetson-agx", machine)
    else:
        assert select_profile("auto", machine).name == "jetson-agx"

"""The lock between the workers of one machine."""

import threading

import pytest

from edgenas.execution.cluster.host_lock import acquire_host_lock


@pytest.mark.parametrize("is_first_exclusive", [False, True])
@pytest.mark.parametrize("is_second_exclusive", [False, True])
def test_host_lock_is_shared_only_between_trainings(
    tmp_path, is_first_exclusive, is_second_exclusive
):
    acquired, should_block = threading.Event(), is_first_exclusive or is_second_exclusive

    def acquire_second_lock():
        with acquire_host_lock(exclusive=is_second_exclusive, directory=tmp_path):
            acquired.set()

    with acquire_host_lock(exclusive=is_first_exclusive, directory=tmp_path):
        threading.Thread(target=acquire_second_lock).start()
        assert acquired.wait(0.2 if should_block else 10) != should_block
    assert acquired.wait(10)

"""Lifetime management for child processes."""

import os
import threading
import time


def exit_with_parent(parent_pid: int) -> None:
    """Exit this process when `parent_pid` exits, so that an orphaned worker frees its memory."""

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=monitor_parent, daemon=True).start()

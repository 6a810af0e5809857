"""Runs an object in a child process, to contain TensorRT's crashes, hangs and memory use."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Concatenate, Generic, ParamSpec, TypeVar

from loky.backend import get_context

from edgenas.core.errors import EdgenasError, EngineBuildError
from edgenas.core.units import format_bytes
from edgenas.device.guard import InsufficientMemoryError, MemoryGuard
from edgenas.device.processes import exit_with_parent

HostT = TypeVar("HostT")
ResultT = TypeVar("ResultT")
Parameters = ParamSpec("Parameters")

HEARTBEAT_TIMEOUT_S = 300
_HEARTBEAT_INTERVAL_S = 1.0
_CALL_TIMEOUT_S = 3600
_POLL_S = 0.1


class SubprocessProxy(Generic[HostT]):
    """Calls the methods of a host object that lives in a child process.

    The child creates the host with `create_host(send_heartbeat)`. `on_poll` is called every
    0.1 s while a call is pending.
    """

    def __init__(
        self,
        create_host: Callable[[Callable[[], None]], HostT],
        guard: MemoryGuard,
        on_poll: Callable[[], None],
        on_jetson: bool,
    ) -> None:
        self._guard, self._on_poll = guard, on_poll
        # A Jetson attributes a child's GPU memory to no process, so any drop in free memory from
        # now on is charged to the child.
        unbudgeted_bytes = guard.sensor.read().free_bytes - guard.read().available_bytes
        self._min_free_bytes = unbudgeted_bytes if on_jetson else 0
        context = get_context("loky")  # it neither forks CUDA nor imports the caller's script
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=_serve_calls, args=(child_pipe, create_host, os.getpid())
        )
        self._process.start()
        child_pipe.close()
        guard.sensor.find_children()

    def call(
        self,
        method: Callable[Concatenate[HostT, Parameters], ResultT],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> ResultT:
        """Return `method(host, *args, **kwargs)`, evaluated in the child.

        Raises EngineBuildError if the child crashes or hangs, and InsufficientMemoryError if it
        exceeds the memory limit.
        """
        return self.call_and_poll(self._on_poll, method, *args, **kwargs)

    def call_and_poll(
        self,
        on_poll: Callable[[], None],
        method: Callable[Concatenate[HostT, Parameters], ResultT],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> ResultT:
        """Like `call`, with `on_poll` in place of the constructor's."""
        start_time = heartbeat_time = time.monotonic()
        try:
            self._pipe.send((method, args, kwargs))
            while True:
                if self._pipe.poll(_POLL_S):
                    message_type, value = self._pipe.recv()
                    if message_type == "error":
                        raise value
                    if message_type == "result":
                        return value
                    heartbeat_time = time.monotonic()
                on_poll()
                self._enforce_memory_limit()
                now = time.monotonic()
                if now - heartbeat_time > HEARTBEAT_TIMEOUT_S or now - start_time > _CALL_TIMEOUT_S:
                    raise EngineBuildError(
                        f"TensorRT hung, and was stopped after {now - start_time:.0f} s."
                    )
        except (EOFError, ConnectionError):
            raise self._create_exit_error() from None

    def close(self) -> None:
        """Kill the child and wait for it to exit."""
        with contextlib.suppress(ProcessLookupError):
            if self._process.exitcode is None:
                os.kill(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._pipe.close()

    def _enforce_memory_limit(self) -> None:
        usage = self._guard.read()
        if usage.available_bytes < 0 or self._guard.sensor.read().free_bytes < self._min_free_bytes:
            raise InsufficientMemoryError(
                f"TensorRT was stopped at the memory limit of {format_bytes(usage.limit_bytes)} "
                "(--memory-budget, or the memory that other programs leave available)."
            )

    def _create_exit_error(self) -> EdgenasError:
        self._process.join()
        exit_code = self._process.exitcode
        if exit_code == -signal.SIGKILL:
            return InsufficientMemoryError(
                "TensorRT was killed, most likely by the kernel for lack of memory."
            )
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        return EngineBuildError(f"TensorRT crashed ({cause}).")


def _serve_calls(
    pipe: Connection, create_host: Callable[[Callable[[], None]], object], parent_pid: int
) -> None:
    exit_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills this process
    os.dup2(2, 1)  # stdout is reserved for the command's results
    with contextlib.suppress(OSError):  # make the OOM killer prefer this process to the parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    lock, last_send_time, host = threading.Lock(), 0.0, None

    def send_message(message_type: str, value: object) -> None:
        nonlocal last_send_time
        with lock:  # TensorRT logs from several threads
            last_send_time = time.monotonic()
            pipe.send((message_type, value))

    def send_heartbeat() -> None:
        if time.monotonic() - last_send_time > _HEARTBEAT_INTERVAL_S:
            send_message("heartbeat", None)

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args, kwargs = pipe.recv()
            try:
                host = host or create_host(send_heartbeat)
                send_message("result", method(host, *args, **kwargs))
            except EdgenasError as error:
                send_message("error", error)
            except Exception as error:
                message = f"TensorRT failed: {type(error).__name__}: {error}"
                send_message("error", EngineBuildError(message))

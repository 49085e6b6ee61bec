"""When a process is asked to stop: by a signal, or by the end of its launcher."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil

# `deepspeed` starts this module, which starts the ranks. Killing the first tells neither of the others.
NODE_LAUNCHER = "deepspeed.launcher.launch"
LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.runner", NODE_LAUNCHER, "torchrun", "torch.distributed.run"}
SECONDS_BETWEEN_LOOKS = 1.0


def _program(process: psutil.Process) -> set[str]:
    """The words that can name it, as in `python -u -m NAME`."""
    try:
        return {os.path.basename(word) for word in process.cmdline()[:4]}
    except psutil.Error:
        return set()


def _launchers() -> list[psutil.Process]:
    """Among this process's ancestors. The others may end freely, as the shell does that ran `nohup`."""
    return [process for process in psutil.Process().parents() if _program(process) & LAUNCHERS]


def _is_orphan(launcher: psutil.Process) -> bool:
    """Whether init has adopted it from a session that is not init's own."""
    return launcher.ppid() == 1 and os.getsid(launcher.pid) not in (launcher.pid, os.getsid(1))


@functools.cache
def first_launchers() -> list[psutil.Process] | None:
    """Those at the first call, which should come early. None if `deepspeed` was killed even before that."""
    found = _launchers()
    return None if len(found) == 1 and NODE_LAUNCHER in _program(found[0]) and _is_orphan(found[0]) else found


class StopRequest:
    def __init__(self, launched: bool) -> None:
        self.number = 0
        self.next_look = 0.0 if launched else float("inf")

    def poll(self) -> int:
        """The first signal that came, or 0. A launcher's end counts as SIGTERM."""
        if not self.number and time.monotonic() >= self.next_look:
            self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            # An ancestor may end in the middle of the look. The next one sees the outcome.
            with contextlib.suppress(psutil.Error):
                if _launchers() != first_launchers():
                    self.note(signal.SIGTERM)
        return self.number

    def note(self, number: int, _frame: Any = None) -> None:
        self.number = self.number or number

    def stop_if_asked(self) -> None:
        if number := self.number:
            self.number = 0
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def stop_request(launched: bool) -> Iterator[StopRequest]:
    """Inside it signals are only noted, and however it ends they are then obeyed.

    That takes the main thread: in any other they stay the program's own.
    """
    request, caught = StopRequest(launched), [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
        caught.append(signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, request.note) for number in caught if in_main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        request.stop_if_asked()

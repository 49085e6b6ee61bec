"""The progress bar of every command."""

import io
import os
import sys
from typing import Any

from tqdm import tqdm

from fastbert.errors import LossyStream

SECONDS_BETWEEN_LOG_LINES = 30


class Bar(tqdm):
    """It leaves no thread behind, and outlives its terminal. In a batch job's log it is a plain line now and then."""

    monitor_interval = 0

    def __init__(self, **options: Any) -> None:
        self.stream, self.in_place = LossyStream(sys.stderr or io.StringIO()), os.isatty(2)
        interval = 0.1 if self.in_place else SECONDS_BETWEEN_LOG_LINES
        super().__init__(file=self.stream, miniters=1, dynamic_ncols=True, mininterval=interval, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.in_place:
            return super().display(msg, pos)
        if msg is None:
            # A bar that is closing is already disabled, and ends its own line.
            self.stream.write(str(self) + "\n" * (not self.disable))
            self.stream.flush()
        return False

    def say(self, message: str) -> None:
        if self.in_place:
            self.write(message, file=self.stream)
        else:
            self.stream.write(f"{message}\n")

"""File locks, which the system releases when their holder is killed."""

import fcntl
from typing import IO


def try_lock(file: IO[bytes], kind: int = fcntl.LOCK_EX) -> bool:
    """Lock `file` until it is closed, unless someone else has it."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

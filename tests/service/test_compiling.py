import fcntl

import numba
import pytest

from dppserve_service.process.compiling import compiling_in_turn


def test_other_workers_wait_only_once_something_is_compiled(tmp_path):
    path = tmp_path / "lock"
    with path.open("w") as other:
        with compiling_in_turn(path):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(other, fcntl.LOCK_UN)
            assert numba.njit(lambda: 1)() == 1
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)

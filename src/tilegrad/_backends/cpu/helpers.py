"""Other processes that compile beside this one, since llvmlite lets only one thread into LLVM.

They need no protocol: they fill the disk cache from the end of the list while this process works
from its beginning, and are stopped once it is through.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from tilegrad._backends import cache
from tilegrad._backends.cpu import jit

WORTH_A_PROCESS = 1 << 20
"""So much source takes a few times as long to compile as Python takes to start."""


@contextlib.contextmanager
def helping_with(sources: Sequence[str], cores: int) -> Iterator[None]:
    missing = [each for each in sources if not cache.holds(*jit.key(each, jit.host()))]
    count = min(cores - 1, sum(map(len, missing)) // WORTH_A_PROCESS)
    if getattr(sys, "frozen", False) or not sys.executable:  # There is no Python to start.
        count = 0
    if count and not cache.is_writable():
        count = 0
    with contextlib.ExitStack() as helpers:
        for number in range(count):
            with contextlib.suppress(OSError):  # This process compiles whatever they do not.
                helper = helpers.enter_context(_start(missing[::-1][number::count]))
                helpers.callback(helper.kill)
        yield


def _start(sources: Sequence[str]) -> "subprocess.Popen[bytes]":
    with tempfile.TemporaryFile("w+") as job:
        json.dump(sources, job)
        job.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=job,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )


if __name__ == "__main__":
    for source in json.load(sys.stdin):
        jit.object_code(source, jit.host())

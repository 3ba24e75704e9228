"""The check that an OpenCL GPU must pass once, before `auto` chooses it.

It runs in a process of its own, since a faulty driver may crash or hang as well as miscompute.
"""

import functools
import os
import subprocess
import sys
import warnings

from tilegrad._backends import cache

PROGRAM = "-m", "tilegrad._quick_check"
MOST_SECONDS = 120


def _fault(name: str) -> str | None:
    """What went wrong with the quick check of a device, if anything."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "there is no Python to start for it"
    try:
        done = subprocess.run(
            [sys.executable, "-P", *PROGRAM, name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=MOST_SECONDS,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish in {MOST_SECONDS} seconds"
    except OSError as error:
        return str(error)
    if done.returncode == 0:
        return None
    if done.returncode == 1 and done.stderr.strip():
        return done.stderr.strip().splitlines()[-1]
    return f"it crashed with status {done.returncode}"


@functools.cache
def passes(name: str, identity: str) -> bool:
    """`identity` names the hardware and its driver. A pass is stored, and a failure warns."""
    key = "passed the quick check", identity
    if cache.read(*key) is not None:
        return True
    if fault := _fault(name):
        warnings.warn(
            f"auto does not use {name}, which failed a quick check ({fault}); see "
            f"`tilegrad check --device {name}`, or name a device to skip the check",
            stacklevel=1,
        )
        return False
    cache.write(b"", *key)
    return True

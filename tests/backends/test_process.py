"""The disk cache, fork, Ctrl-C and idle threads. Each test starts processes of its own."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tilegrad._backends import cache

PRODUCT = """
import sys
import tilegrad as tg

x = tg.ones(256, 256, device=sys.argv[1])
product = tg.compile(lambda x: (x @ x).sum())
assert product(x).item() == 256**3
"""
FORK = """
import os

if not (child := os.fork()):
    os._exit(0 if (product(x).item(), (x + x).sum().item()) == (256**3, 2 * 256**2) else 1)
assert os.waitpid(child, 0)[1] == 0
assert product(x).item() == 256**3
"""
IDLE = """
import threading, time
from pathlib import Path

def state(thread):
    status = Path(f"/proc/self/task/{thread.native_id}/stat").read_text()
    return status.rpartition(")")[2].split()[0]

tg.set_num_threads(3)
for _ in range(2):
    assert product(x).item() == 256**3
    helpers = [each for each in threading.enumerate() if each is not threading.main_thread()]
    assert len(helpers) == 2
    while any(each.wanted.is_set() or state(each) != "S" for each in helpers):
        time.sleep(0.01)
"""
BUSY = """
import os, signal, threading
from tilegrad._backends import registry

thread = threading.Thread(target=registry.device("cpu").lock.acquire)
thread.start()
thread.join()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(product(x).item() != 256**3)
assert os.waitpid(child, 0)[1] == 0
"""
FIRST_USE = """
from concurrent.futures import ThreadPoolExecutor
import tilegrad as tg

with ThreadPoolExecutor(3) as threads:
    assert sum(threads.map(lambda n: tg.ones(2) * n, [1, 2, 3])).tolist() == [6, 6]
"""
SCATTERED = """
import ctypes, mmap
from ctypes import c_int, c_long, c_size_t, c_void_p
from tilegrad._backends.cpu import jit

source = "define double @f() { ret double 1.25 }"
libraries, libc = [jit.Library(source, "f")], ctypes.CDLL(None)
libc.mmap.restype, libc.mmap.argtypes = c_void_p, [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
start = libc.mmap(None, 8 << 32, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
for number in range(8):
    assert libc.munmap(c_void_p(start + (number << 32)), c_size_t(mmap.PAGESIZE)) == 0
for _ in range(3000):  # Enough to use up all earlier gaps.
    libraries.append(jit.Library(source, "f"))
    assert ctypes.CFUNCTYPE(ctypes.c_double)(libraries[-1]["f"])() == 1.25
"""
ENDLESS = """
import signal

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
tg.set_num_threads(3)
model = tg.nn.Linear(256, 256)
optimizer = tg.optim.SGD(model.parameters(), lr=1e-4)

@tg.compile
def step(x):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()

try:
    for number in range(10**12):
        step(x)
        if number == 20:
            print("running", flush=True)
finally:
    print(product(x).item() == 256**3)
"""


def run(script, device="cpu", **environment):
    """The script's standard error. It must succeed, and must not hang."""
    command = [sys.executable, "-c", script, device]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def entries(folder):
    return {
        path: (path.stat().st_ino, path.read_bytes()) for path in (folder / "kernels").iterdir()
    }


@pytest.mark.slow_on("opencl", "cuda")
def test_a_warm_cache_is_only_read_and_a_damaged_one_is_mended(tmp_path, device):
    run(PRODUCT, device, TILEGRAD_CACHE=str(tmp_path))
    cold = entries(tmp_path)
    assert cold
    assert run(PRODUCT, device, TILEGRAD_CACHE=str(tmp_path)) == ""
    assert entries(tmp_path) == cold

    damages = [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:-1] + bytes([x[-1] ^ 1])]
    for number, (path, (_, content)) in enumerate(cold.items()):
        path.write_bytes(damages[number % 3](content))
    assert "damaged" in run(PRODUCT, device, TILEGRAD_CACHE=str(tmp_path))
    assert run(PRODUCT, device, TILEGRAD_CACHE=str(tmp_path)) == ""


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    assert "set TILEGRAD_CACHE" in run(PRODUCT, TILEGRAD_CACHE=str(tmp_path / "file"))


def test_a_full_disk_leaves_no_part_of_an_entry(tmp_path, monkeypatch):
    def fill(path, content, write=Path.write_bytes):
        write(path, content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.warns(UserWarning, match="No space left"):
        assert cache.cached(lambda: b"a binary", "a source") == b"a binary"
    assert entries(tmp_path) == {}


@pytest.mark.slow
def test_processes_can_fill_one_cache_together(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        errors = threads.map(lambda _: run(PRODUCT, TILEGRAD_CACHE=str(tmp_path)), range(3))
        assert list(errors) == [""] * 3
    filled = entries(tmp_path)
    assert run(PRODUCT, TILEGRAD_CACHE=str(tmp_path)) == ""
    assert entries(tmp_path) == filled
    assert not any(path.suffix for path in filled)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts mappings")
def test_kernels_link_when_free_pages_lie_gigabytes_apart():
    assert run(SCATTERED) == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_and_its_parent_both_keep_computing():
    assert "Traceback" not in run(PRODUCT + "tg.set_num_threads(3)\nproduct(x)\n" + FORK)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_forked_while_another_thread_has_the_device_can_compute():
    assert "Traceback" not in run(PRODUCT + BUSY)


def test_threads_that_open_a_device_together_get_the_same_one():
    assert run(FIRST_USE) == ""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="thread states come from /proc")
def test_idle_threads_go_to_sleep_and_wake_again():
    assert run(PRODUCT + IDLE) == ""


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to one process")
def test_ctrl_c_ends_a_training_loop_and_leaves_the_device_usable():
    command = [sys.executable, "-c", PRODUCT + ENDLESS, "cpu"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            output, errors = child.communicate(timeout=60)
        finally:
            child.kill()
    assert (child.returncode, output) == (-signal.SIGINT, "True\n"), errors
    assert errors.splitlines()[-1] == "KeyboardInterrupt"

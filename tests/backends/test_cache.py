"""The disk cache is private and bounded, and leaves the user's other files alone."""

import grp
import hashlib
import json
import os
import pwd
import stat
from types import SimpleNamespace

import platformdirs
import pytest

from tilegrad._backends import cache, tunings


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A cache's folder that does not exist yet, under a umask that holds nothing back."""
    monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path / "cache"))
    umask = os.umask(0)
    yield tmp_path / "cache"
    os.umask(umask)


def modes(root):
    return [stat.S_IMODE(path.stat().st_mode) for path in (root, *sorted(root.rglob("*")))]


def test_a_new_cache_is_private(root):
    cache.write(b"code", "key")
    assert modes(root) == [0o700, 0o700, 0o600]
    assert cache.read("key") == b"code"


def test_the_default_folder_is_made_private_and_a_loose_entry_is_replaced(root, monkeypatch):
    cache.write(b"planted", "key")
    for path in root, *root.rglob("*"):
        path.chmod(0o777)
    monkeypatch.delenv("TILEGRAD_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: root)
    assert cache.cached(lambda: b"code", "key") == b"code"
    assert modes(root) == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o702])
def test_a_chosen_folder_that_others_can_write_is_not_read_written_or_changed(mode, root):
    cache.write(b"planted", "key")
    root.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write.*set TILEGRAD_CACHE"):
        assert cache.cached(lambda: b"code", "key") == b"code"
    assert not cache.holds("key") and not cache.is_writable()
    assert modes(root)[0] == mode
    root.chmod(0o755)
    assert cache.read("key") == b"planted"


@pytest.mark.parametrize(
    ("owner", "group", "members", "others"),
    [
        (1000, "me", [], False),
        (0, "me", ["me"], False),
        (1001, "me", [], True),
        (1000, "me", ["you"], True),
        (1000, "users", [], True),
    ],
)
def test_who_counts_as_another_user(owner, group, members, others, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr(grp, "getgrgid", lambda _: SimpleNamespace(gr_name=group, gr_mem=members))
    status = SimpleNamespace(st_uid=owner, st_gid=5, st_mode=0o775)
    assert cache._others_can_write(status) == others


def test_the_least_recently_used_entries_go_and_nothing_else_does(root, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 200_000)
    cache.write(b"often used", "favourite")
    kept = [root / "tuned" / f"{'0' * 16}.json", root / "kernels" / "mine.cl", root / ("0" * 40)]
    for path in kept:
        cache.replace_file(path, bytes(300_000))
        os.utime(path, (0, 0))
    for number in range(100):
        cache.write(bytes(9000), str(number))
        entries = set((root / "kernels").iterdir()) - set(kept)
        assert sum(path.stat().st_size for path in entries) <= 200_000
        for path in entries:  # A day passes.
            os.utime(path, (0, max(0, path.stat().st_mtime - 86400)))
        assert cache.read("favourite") == b"often used"
    held = [number for number in range(100) if cache.holds(str(number))]
    assert len(held) >= 18 and held == list(range(100 - len(held), 100))
    assert all(path.exists() for path in kept)


@pytest.mark.parametrize("cores", [64, 4], ids=["same", "under a quota"])
def test_tunings_of_format_1_are_found_even_in_a_shared_folder(cores, root, monkeypatch):
    identity = "znver3, 64 cores, 256-bit vectors; LLVM 22"
    (root / "tuned").mkdir(parents=True)
    file = root / "tuned" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    file.write_text(json.dumps({"format": 1, "device": identity, "plans": {"product": "plan"}}))
    monkeypatch.setattr(tunings, "allowed_cores", lambda: 64)
    description = f"znver3, {cores} cores, 256-bit vectors"
    device = SimpleNamespace(description=description, driver=lambda: "LLVM 22")
    assert tunings.load(device) == {"product": "plan"}

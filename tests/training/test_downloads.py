"""Weights that cannot be fetched or read get one message. A local server stands in for the hub."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from safetensors.numpy import load

from tests.cli.test_commands import FORMAT_1, tilegrad

__all__ = ["tilegrad"]
FILES = {"config.json": b"{}", "model.safetensors": (FORMAT_1 / "model.safetensors").read_bytes()}
INDEX = {"weight_map": dict.fromkeys(load(FILES["model.safetensors"]), "1.safetensors")}
SHARDED = {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    "1.safetensors": FILES["model.safetensors"],
}
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "absent": (404, "RepoNotFound"),
    "empty": (404, "EntryNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    """Serves /OWNER/NAME/resolve/main/FILE. The NAME says what goes wrong."""

    def do_HEAD(self):
        parts = self.path.split("/")
        files = SHARDED if parts[2] == "sharded" else FILES
        status, code = REFUSALS.get(
            parts[2], (200, "") if parts[-1] in files else REFUSALS["empty"]
        )
        contents = files.get(parts[-1], b"") if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", f'"{len(contents)}"')
        self.send_header("Content-Length", str(len(contents)))
        self.end_headers()
        return contents[:1000] if parts[2] == "cut" else contents

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments): ...


@pytest.fixture
def train_from(tilegrad, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"

        def connect(self, target, real=socket.socket.connect):
            assert target == server.server_address
            real(self, target)

        monkeypatch.setattr(socket.socket, "connect", connect)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        options = "--data", "data", "--epochs", "1", "--device", "cpu", "--json"
        yield lambda name: tilegrad("train", "lenet", "--weights", f"hf:{name}", *options)
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/cut", ["cannot fetch owner/cut", "closed connection", "try again"]),
        ("owner/gated", ["owner/gated is gated", "HF_TOKEN"]),
        ("owner/absent", ["has no model owner/absent"]),
        ("owner/empty", ["give a model that has config.json and model.safetensors"]),
        ("a/b/c", ["OWNER/NAME"]),
    ],
)
@pytest.mark.slow
def test_a_download_that_fails(train_from, name, words):
    assert train_from(name).refuses(*words)
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["owner/whole", "owner/sharded"])
def test_a_download_that_succeeds(train_from, name):
    assert train_from(name).json["accuracy"] == 1


@pytest.mark.parametrize("dtype", ["F8_E4M3", "F8_E5M2"])
def test_weights_in_float8_are_refused(tilegrad, dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [2], "data_offsets": [0, 2]}}).encode()
    Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\0\0")
    refusal = tilegrad("train", "lenet", "--data", "data", "--weights", "w.safetensors")
    assert refusal.refuses(f"w.safetensors holds 'w' as {dtype}", "float32")

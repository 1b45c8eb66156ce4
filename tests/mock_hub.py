"""A Hugging Face Hub on loopback, with fresh cache folders, and a tiny checkpoint to put on it."""

import hashlib
import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants
from numpy.typing import NDArray

from specdec_cli.reporting import Advance, Reporter


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, dict[str, bytes]] = {}
        self.gated: set[str] = set()
        self.requests: list[str] = []
        self.downloads: list[str] = []
        self.resumed_at: list[int] = []
        # The download of this file stops halfway, sets `stalled`, and goes on once `resume` is set.
        self.stall_on: str | None = None
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def commit(self, repo: str) -> str:
        return hashlib.sha1(b"".join(name.encode() + data for name, data in self.repos[repo].items())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        hub = self.server
        hub.requests.append(self.path)
        route = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")
        repo, filename = "/".join(route[1:3]), "/".join(route[5:])
        if repo not in hub.repos:
            self._send_headers(401, {"X-Error-Code": "RepoNotFound"})
        elif not filename:
            files = [{"rfilename": name} for name in hub.repos[repo]]
            body = json.dumps({"id": repo, "sha": hub.commit(repo), "siblings": files}).encode()
            self._send_headers(200, {}, len(body))
            self.wfile.write(body)
        elif repo in hub.gated:
            self._send_headers(401, {"X-Error-Code": "GatedRepo"})
        elif filename not in hub.repos[repo]:
            self._send_headers(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self._send_file(repo, filename)

    do_HEAD = do_GET

    def _send_file(self, repo: str, filename: str) -> None:
        hub = self.server
        data = hub.repos[repo][filename]
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit(repo)}
        if start := int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0]):
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            hub.resumed_at.append(start)
            data = data[start:]
        headers["X-HF-Warning"] = "The real Hub sends warnings like this one."
        self._send_headers(206 if start else 200, headers, len(data))
        if self.command == "HEAD":
            return
        hub.downloads.append(filename)
        with suppress(ConnectionError):
            self.wfile.write(data[: len(data) // 2])
            if filename == hub.stall_on:
                hub.stalled.set()
                hub.resume.wait()
            self.wfile.write(data[len(data) // 2 :])

    def _send_headers(self, status: int, headers: dict[str, str], length: int = 0) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture(name="hub")
def hub_fixture(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    """Points this process and its children at an empty hub and empty caches."""
    hub = MockHub()
    threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    # huggingface_hub read its environment when it was imported.
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield hub
    hub.resume.set()
    hub.shutdown()
    hub.server_close()


class RecordingReporter(Reporter):
    def __init__(self) -> None:
        self.notices: list[str] = []
        self.tasks: dict[str, tuple[float, list[float]]] = {}

    def notice(self, message: str) -> None:
        self.notices.append(message)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        self.tasks[label] = (total, [])
        yield self.tasks[label][1].append


_CHILD = """
import sys
from specdec_cli.errors import SpecdecError
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
reporter = Reporter()
{before}
try:
    print(resolve_model(sys.argv[1], reporter, 1))
except SpecdecError as error:
    sys.exit(str(error))
{after}
"""


def resolve_in_child(reference: str, before: str = "", after: str = "") -> subprocess.Popen[str]:
    command = [sys.executable, "-c", _CHILD.format(before=before, after=after), reference]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def limit_file_size(size: int) -> str:
    """Code for `before` that makes writes fail as they do on a full disk."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


def tiny_config() -> dict[str, Any]:
    """As wide as one K-quant block, with fewer KV heads than heads and two ids that no token uses."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 8,
        "max_position_embeddings": 128,
        "num_hidden_layers": 1,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 130000,
        "rope_scaling": None,
        "tie_word_embeddings": True,
    }


def tiny_tokenizer() -> dict[str, Any]:
    steps = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "added_tokens": [
            {"id": 0, "content": "<|end|>", "special": True},
            {"id": 5, "content": "<tool>", "special": False},
        ],
        "model": {"type": "BPE", "vocab": {"<|end|>": 0, "a": 1, "b": 2, "ab": 3, "Ċ": 4}, "merges": ["a b"]},
    }


def tiny_weights() -> dict[str, NDArray[Any]]:
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (256,), "post_attention_layernorm": (256,)}
    layer |= {f"self_attn.{name}_proj": (128 if name in "kv" else 256, 256) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (256, 256) for name in ("gate", "up", "down")}
    shapes = {"embed_tokens": (8, 256), "norm": (256,)} | {f"layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(size=shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()
    }


def tiny_checkpoint(
    config: dict[str, Any] | None = None,
    tokenizer: dict[str, Any] | None = None,
    weights: dict[str, NDArray[Any]] | None = None,
) -> dict[str, bytes]:
    """The files of a repo. Each argument replaces top-level entries of its part."""
    return {
        "config.json": json.dumps(tiny_config() | (config or {})).encode(),
        "tokenizer.json": json.dumps(tiny_tokenizer() | (tokenizer or {})).encode(),
        "tokenizer_config.json": json.dumps({"eos_token": "<|end|>", "chat_template": "{{ messages }}"}).encode(),
        "model.safetensors": safetensors.numpy.save(tiny_weights() | (weights or {})),
    }

"""Devices with memory of their own: this machine's GPU if it has one, and RPC peers on loopback."""

import ctypes
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from specdec_cli.llama import ggml
from specdec_cli.llama.placement import devices
from specdec_cli.system.processes import python_command

LOCAL_GPUS = devices.gpus()
_all_gpus = devices.gpus


def serve(address):
    """What ggml-rpc-server does, which the binding does not build."""
    start = ggml.backend_function(ggml.backend_by_name(b"RPC"), b"ggml_backend_rpc_start_server")
    cpu = (ctypes.c_void_p * 1)(ggml.backend_device_at(ggml.backend_by_name(b"CPU"), 0))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, *[ctypes.c_size_t] * 2, ctypes.c_void_p)
    signature(start)(address.encode(), None, 1, 1, cpu)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def running_peer():
    if not ggml.backend_by_name(b"RPC"):
        (pytest.fail if os.environ.get("SPECDEC_TEST_RPC") else pytest.skip)("llama.cpp was built without RPC")
    address = free_address()
    with subprocess.Popen(python_command(__name__, "serve", address), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(address.split(":")):
                    break
                time.sleep(0.05)
            yield SimpleNamespace(address=address, process=process)
        finally:
            process.kill()


@pytest.fixture(name="peers", scope="session")
def peers_fixture():
    with running_peer() as first, running_peer() as second:
        yield first.address, second.address


@pytest.fixture(name="gpu")
def gpu_fixture(request, monkeypatch):
    """Gives this process one GPU. Without a real one, a peer takes its place."""
    found = LOCAL_GPUS[0] if LOCAL_GPUS else _all_gpus(request.getfixturevalue("peers")[:1])[0]._replace(is_local=True)
    monkeypatch.setattr(devices, "gpus", lambda peers=(): [found])
    return found

"""Other machines, through llama.cpp's RPC back end."""

import ctypes
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama import ggml
from specdec_cli.llama.library import REINSTALL, take_errors
from specdec_cli.system.worker import Worker

PATIENCE_SECONDS = 10
LOST_PEER = "Remote RPC server crashed"
_NO_GRAPH_REUSE = "LLAMA_GRAPH_REUSE_DISABLE"
_AbortCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_callbacks: list[object] = []  # They must outlive every native call.
_CONNECTOR = Worker("specdec-rpc")  # llama.cpp waits for a peer without a time limit, and deaf to Ctrl-C.


def devices_of(peer: str) -> list[int]:
    """Connects the first time that it is asked."""
    backend = ggml.backend_by_name(b"RPC")
    if not backend:
        raise SpecdecError(f'This llama.cpp was built without RPC. Rebuild it: CMAKE_ARGS="-DGGML_RPC=on" {REINSTALL}')
    address = ggml.backend_function(backend, b"ggml_backend_rpc_add_server")
    add_server = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(address)
    take_errors()
    try:
        server = _CONNECTOR.submit(lambda: add_server(peer.encode())).result(PATIENCE_SECONDS)
    except TimeoutError:
        raise SpecdecError(
            f"The peer {peer} did not answer in {PATIENCE_SECONDS} s. "
            "ggml-rpc-server serves one client at a time: check the address, or stop the other client and restart it."
        ) from None
    if not server:
        raise unusable(peer, take_errors())
    return [ggml.backend_device_at(server, index) for index in range(ggml.backend_device_count(server))]


def unusable(peer: str, reason: str) -> SpecdecError:
    return SpecdecError(f"Cannot use the peer {peer} ({reason}). Start ggml-rpc-server there, from the same llama.cpp.")


def refuse_duplicates(peers: Sequence[str]) -> None:
    """The second connection to a peer would wait for the first for ever."""
    names: dict[tuple[str, int], str] = {}
    for peer in peers:
        host, _, port = peer.partition(":")
        try:
            other = names.setdefault((socket.gethostbyname(host), int(port)), peer)
        except (OSError, UnicodeError) as error:
            raise unusable(peer, str(error)) from None
        if other != peer:
            raise UsageError(f"--rpc names one peer twice, as {other} and {peer}. Drop one of them.")


@contextmanager
def sharing_a_peer() -> Iterator[None]:
    """Contexts that are made in here send their graph with every pass.

    When one context frees a buffer, a peer forgets the graphs of all, and hangs up if another asks for its own.
    """
    os.putenv(_NO_GRAPH_REUSE, "1")
    try:
        yield
    finally:
        os.putenv(_NO_GRAPH_REUSE, os.environ.get(_NO_GRAPH_REUSE, "0"))


def exit_if_lost(peers: Sequence[str], last_words: Callable[[str], None]) -> None:
    """llama.cpp aborts the process when a peer goes away, on a thread of its own. This exits with a message."""

    def explain(message: bytes) -> None:
        if LOST_PEER.encode() not in message:
            last_words(message.decode(errors="replace"))
            return
        which = f"the peer {peers[0]}" if len(peers) == 1 else f"one of the peers {', '.join(peers)}"
        try:
            last_words(f"Lost {which}. Start ggml-rpc-server there again, and check its memory and the network.")
        finally:
            os._exit(1)

    _callbacks.append(callback := _AbortCallback(explain))
    ggml.set_abort_callback(callback)

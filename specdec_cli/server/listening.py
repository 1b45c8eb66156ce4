"""The socket, and running the application on it until a signal ends it."""

import ipaddress
import socket
from types import FrameType

import uvicorn

from specdec_cli import SpecdecError, UsageError
from specdec_cli.server.app import make_app
from specdec_cli.server.guard import Access
from specdec_cli.server.jobs import Jobs

SHUTDOWN_SECONDS = 5  # For clients that are still sending or reading.


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Called before the model loads, so that a bad address fails quickly."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except OSError, UnicodeError:
        raise UsageError(f"--host {host!r} is not an address. Give one of this machine's, such as 127.0.0.1.") from None
    if not (access.api_key or ipaddress.ip_address(address[0]).is_loopback):
        raise UsageError(
            f"Other machines could reach {host}, so it needs a key. Set SPECDEC_API_KEY, or pass --api-key."
        )
    try:
        listener = socket.create_server(address[:2], family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise SpecdecError(f"Cannot listen on {host}, port {port}: {reason}. Pass another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a body would wait for its header's receipt.
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(self, jobs: Jobs, access: Access) -> None:
        config = uvicorn.Config(
            make_app(jobs, access),
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._jobs = jobs

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Running and waiting requests get an error, and the status is 0."""
        self.should_exit = True
        self._jobs.stop()

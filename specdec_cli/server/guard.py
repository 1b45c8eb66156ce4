"""Refuses requests that a web page or a stranger could make."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec_cli.server.replies import error_body


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Collection[str] = ()  # Names that may be in Host, in lower case.
    origins: Collection[str] = ()


@dataclass
class Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope, Headers(scope=scope)):
            status, code, message = refusal
            await JSONResponse(error_body(message, code), status)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, scope: Scope, headers: Headers) -> tuple[int, str, str] | None:
        if not self._is_allowed_host(headers.get("host", "")):
            return 403, "host_not_allowed", "That Host is not allowed. Start the server with --allow-host NAME."
        if "origin" in headers and headers["origin"] not in self.access.origins:
            return 403, "origin_not_allowed", "That Origin is not allowed. Start the server with --allow-origin URL."
        if self.access.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self.access.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return 401, "invalid_api_key", "The API key is wrong or missing. Send it as Authorization: Bearer KEY."
        # A page can post other types to any site without asking first.
        if (
            scope["method"] == "POST"
            and headers.get("content-type", "").split(";")[0].strip().lower() != "application/json"
        ):
            return 415, "json_required", "The body must be JSON. Send Content-Type: application/json."
        return None

    def _is_allowed_host(self, header: str) -> bool:
        """DNS rebinding needs a name, so an address is safe."""
        name = (header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]).lower()
        try:
            return ipaddress.ip_address(name).is_loopback or bool(self.access.api_key) or name in self.access.hosts
        except ValueError:
            return name == "localhost" or name in self.access.hosts

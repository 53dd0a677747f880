"""A viser server that, on a loopback address, accepts only pages with a loopback origin."""

import io
import ipaddress
import os
import socket
import sys
import threading
import webbrowser
from contextlib import redirect_stdout, suppress
from urllib.parse import urlsplit

import viser
from viser.infra import WebsockClientConnection
from websockets import ConnectionClosed

from ugg4d.runtime.errors import UserError

_POLICY_VIOLATION = 1008


def start_server(host: str, port: int) -> viser.ViserServer:
    """Listen on `port`, or on the next one that is free."""
    if not 0 <= port <= 65535:
        raise UserError(f"the port must be from 0 to 65535, not {port}")
    try:
        # viser hangs on an address that it cannot bind.
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(f"cannot listen on {host}: {error.strerror}") from error
    with redirect_stdout(io.StringIO()):
        server = viser.ViserServer(host, port, verbose=False)
    if _is_loopback(host):
        _reject_foreign_origins(server)
    return server


def get_url(server: viser.ViserServer) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.get_host(), server.get_host())
    return f"http://{f'[{host}]' if ':' in host else host}:{server.get_port()}"


def open_browser(server: viser.ViserServer) -> None:
    """Open the default browser. Skip it without a display, where a text browser would take over the terminal."""
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=(get_url(server),), daemon=True).start()


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _reject_foreign_origins(server: viser.ViserServer) -> None:
    """Close connections from other origins: browsers let any site open a local websocket and read the frames.

    viser 1.1 has no origin option and does not expose request headers, hence the private attributes and the pinned
    version.
    """
    websocket_server = server._websock_server

    @websocket_server.on_client_connect
    async def _(client: WebsockClientConnection) -> None:
        connection = websocket_server._live_connections[client.client_id]
        origin = connection.request and connection.request.headers.get("Origin")
        if origin and not _is_loopback(urlsplit(origin).hostname):
            await connection.close(_POLICY_VIOLATION, "only local pages may connect")
            with suppress(ConnectionClosed):
                while True:
                    await connection.recv()  # Discard the requests that are already queued.

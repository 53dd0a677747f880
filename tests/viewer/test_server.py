import pytest
import viser
from websockets import ConnectionClosed
from websockets.sync.client import connect

from ugg4d import UserError
from ugg4d.viewer.server import get_url, start_server


def test_server_accepts_only_loopback_origins():
    server = start_server("127.0.0.1", 0)

    def receive_first_message(origin):
        url = get_url(server).replace("http", "ws")
        with connect(url, origin=origin, subprotocols=[f"viser-v{viser.__version__}"], proxy=None) as socket:
            return socket.recv(timeout=30)

    try:
        assert receive_first_message(get_url(server)) and receive_first_message("http://localhost:1234")
        for origin in ("https://other.invalid", "http://localhost.other.invalid", "null"):
            with pytest.raises(ConnectionClosed, match="only local pages"):
                receive_first_message(origin)
    finally:
        server.stop()


def test_out_of_range_port_is_rejected():
    with pytest.raises(UserError, match="port"):
        start_server("127.0.0.1", 70_000)

"""Flow control: send frames no faster than clients draw them, or a slow client's queue would grow unbounded."""

from contextlib import suppress
from threading import Thread
from time import monotonic

import viser

_ACK_TIMEOUT = 10
"""Seconds after which an unresponsive client no longer blocks the others."""


class FlowControl:
    def __init__(self, server: viser.ViserServer) -> None:
        self._server = server
        self._request_times: dict[int, float] = {}
        """The time of each unacknowledged request, by client id."""

    @property
    def ready(self) -> bool:
        """Whether the last frame has been drawn."""
        request_times = list(self._request_times.values())
        if not request_times:
            return True
        return len(request_times) < len(self._server.get_clients()) and monotonic() - max(request_times) > _ACK_TIMEOUT

    def on_frame_sent(self) -> None:
        self._server.flush()
        for client_id, client in self._server.get_clients().items():
            if client_id not in self._request_times:
                self._request_times[client_id] = monotonic()
                Thread(target=self._await_ack, args=(client,), daemon=True).start()

    def _await_ack(self, client: viser.ClientHandle) -> None:
        # A client handles messages in order, so any reply acknowledges the frame. This request is the cheapest.
        with suppress(RuntimeError):  # The client disconnected, or replied with an error.
            client.local_storage.get_item("drawn")
        del self._request_times[client.client_id]

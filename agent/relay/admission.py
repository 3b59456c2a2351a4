"""What each client may hold at once, with no I/O."""

from collections import Counter

from agent.relay.reasons import Failure, Reason
from agent.relay.routes import Limits


class Admission:
    def __init__(self, limits: Limits, most_connections: int) -> None:
        self.connections = 0
        self._limits = limits
        self._most_connections = most_connections
        self._connections_of: dict[str, int] = {}
        self._handshake_bytes_of: Counter[str] = Counter()

    def admit(self, client: str) -> None:
        count, allowance = self._connections_of.get(client, 0), self._limits.connections_per_client
        if self.connections >= self._most_connections:
            raise Failure(
                Reason.TOO_MANY_CONNECTIONS, f"the relay is at its {self._most_connections} connections"
            )
        if count >= allowance:
            raise Failure(Reason.TOO_MANY_CONNECTIONS, f"this client is at its {allowance} connections")
        self.connections += 1
        self._connections_of[client] = count + 1

    def release(self, client: str) -> None:
        self.connections -= 1
        if count := self._connections_of.pop(client) - 1:
            self._connections_of[client] = count

    def change_handshake_bytes(self, client: str, change: int) -> None:
        """Count the bytes of unfinished handshakes: thousands, each within its limit, would fill memory."""
        total = self._handshake_bytes_of[client] + change
        if change > 0 and total > self._limits.handshake_bytes_per_client:
            raise Failure(Reason.HANDSHAKE_TOO_LARGE, "this client has too many unfinished handshakes")
        self._handshake_bytes_of[client] = total
        if not total:
            del self._handshake_bytes_of[client]

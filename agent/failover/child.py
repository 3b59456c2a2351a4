"""The agent's end of a child process."""

import asyncio
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import structlog

log = structlog.get_logger()
_RESTART_DELAY = 0.5


class Child:
    """Starts with its first orders, is restarted if it dies, and ends when the agent does."""

    def __init__(self, module: str, on_state: Callable[[], None]) -> None:
        self._module, self._on_state = module, on_state
        # What it last told us; empty while it is not running.
        self.state: dict[str, Any] = {}
        self.error = ""
        self._orders: dict[str, dict[str, Any]] = {}
        self._identity: object = None
        self._task: asyncio.Task[None] | None = None
        self._stdin: asyncio.StreamWriter | None = None

    def configure(self, orders: dict[str, Any]) -> None:
        """Its main orders. A new address, port or index needs a new process."""
        identity = orders["me"], orders["address"], orders["port"]
        if identity != self._identity:
            self.stop()
            self._identity, self._task = identity, asyncio.create_task(self._supervise())
        self.order("", orders)

    def order(self, topic: str, order: dict[str, Any], again: bool = False) -> None:
        """The latest order on each topic is repeated to a restarted child."""
        if again or self._orders.get(topic) != order:
            self._orders[topic] = order
            self._send(order)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._stdin = self._identity = None
        self.state, self.error = {}, ""

    def _send(self, order: dict[str, Any]) -> None:
        if self._stdin and not self._stdin.is_closing():
            self._stdin.write(json.dumps(order).encode() + b"\n")

    async def _supervise(self) -> None:
        while True:
            await self._run_once()
            self._stdin, self.state = None, {}
            log.error("child process ended", module=self._module, error=self.error)
            self._on_state()
            await asyncio.sleep(_RESTART_DELAY)

    async def _run_once(self) -> None:
        # Isolated and without site-packages: it needs only the standard library, and starts in 30 ms.
        root = str(Path(__file__).parents[2])
        program = f"import sys; sys.path.append({root!r}); from {self._module} import main; main()"
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-IS", "-c", program, stdin=pipe, stdout=pipe, limit=1 << 22
        )
        assert process.stdin and process.stdout
        try:
            self._stdin = process.stdin
            for topic in sorted(self._orders):
                self._send(self._orders[topic])
            async for line in process.stdout:
                state = json.loads(line)
                self.error = state.get("error", "")
                self.state = {} if self.error else state
                self._on_state()
        finally:
            process.stdin.close()
            await process.wait()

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

    def __init__(self, module: str, on_state: Callable[[], None], lend: int | None = None) -> None:
        """`lend` is a descriptor that the child inherits."""
        self._lent = () if lend is None else (lend,)
        self._running: set[asyncio.Task[None]] = set()
        self._module, self._on_state = module, on_state
        # What it last told us; empty while it is not running.
        self.state: dict[str, Any] = {}
        self.error = ""
        self._orders: dict[str, dict[str, Any]] = {}
        self._identity: object = None
        self._task: asyncio.Task[None] | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._stdin: asyncio.StreamWriter | None = None

    def configure(self, orders: dict[str, Any], identity: object) -> None:
        """Its main orders. A new identity, such as a port to bind, needs a new process."""
        if identity != self._identity:
            self.stop()
            self._identity, self._task = identity, asyncio.create_task(self._supervise())
            self._running.add(self._task)
            self._task.add_done_callback(self._running.discard)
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

    def kill(self) -> None:
        """It is started again."""
        if self._process and self._process.returncode is None:
            self._process.kill()

    async def ended(self) -> None:
        await asyncio.gather(*self._running, return_exceptions=True)

    def _send(self, order: dict[str, Any]) -> None:
        if self._stdin and not self._stdin.is_closing():
            self._stdin.write(json.dumps(order).encode() + b"\n")

    async def _supervise(self) -> None:
        while True:
            try:
                await self._run_once()
            except Exception:
                log.exception("cannot run a child process", module=self._module)
            self._stdin, self.state = None, {}
            self.error = self.error or f"the process {self._module} ended; see the agent's log"
            log.error("child process ended", module=self._module, error=self.error)
            self._on_state()
            await asyncio.sleep(_RESTART_DELAY)

    async def _run_once(self) -> None:
        # With our own import path but without `site`, which would load what the child has no use for.
        path = [str(Path(__file__).parents[1]), *sys.path[1:]]
        program = f"import sys; sys.path[:] = {path!r}; from {self._module} import main; main()"
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-IS", "-c", program, stdin=pipe, stdout=pipe, limit=1 << 24, pass_fds=self._lent
        )
        assert process.stdin and process.stdout
        try:
            self._process, self._stdin = process, process.stdin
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

"""What the controller and the agent share as processes: flags, logs, probes, metrics and signals."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gateway.api.errors import UserError

# Says what is wrong, or nothing.
Check = Callable[[], str]


class Flags(argparse.ArgumentParser):
    """Each option can also be set in the environment: --http-port as EGRESS_HTTP_PORT."""

    def __init__(self, description: str | None, http_port: int) -> None:
        super().__init__(description=description, epilog=Flags.__doc__)
        self.option("--namespace", "egress-system", "our own namespace", variable="POD_NAMESPACE")
        self.option("--http-port", http_port, "port of /healthz, /readyz and /metrics; 0 for none", type=int)
        self.option("--log-level", "info", "the least severe to log", choices=["debug", "info", "warning"])
        self.option(
            "--watch-seconds", 45, "a silent watch is replaced after at most this long", type=positive
        )

    def option(self, flag: str, default: object, text: str, variable: str = "", **details: Any) -> None:
        shown = f"${variable}, else {default}" if variable else default
        variable = variable or "EGRESS" + flag[1:].upper().replace("-", "_")
        value = os.environ.get(variable) or str(default)
        if value not in details.get("choices", [value]):
            self.error(f"{variable} must be one of {', '.join(details['choices'])}")
        self.add_argument(flag, default=value, help=f"{text} (default: {shown})", **details)


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def configure_logs(level: str) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


@asynccontextmanager
async def serve_probes(
    port: int, health: Check, readiness: Check, collect: Callable[[], Awaitable[str]] | None = None
) -> AsyncIterator[None]:
    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            more = await collect() if collect else ""
            return web.Response(
                body=generate_latest() + more.encode(), headers={"Content-Type": CONTENT_TYPE_LATEST}
            )
        check = {"/healthz": health, "/readyz": readiness}.get(request.path)
        if check is None:
            return web.Response(status=404)
        problem = check()
        return web.Response(status=503 if problem else 200, text=(problem or "ok") + "\n")

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.5)
    await runner.setup()
    try:
        if port:
            try:
                await web.TCPSite(runner, port=port).start()
            except OSError as error:
                raise UserError(f"cannot listen on port {port} ({error}); set --http-port") from error
        yield
    finally:
        await runner.cleanup()


async def first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run jobs until one returns or raises, then cancel the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def terminated() -> None:
    received = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, received.set)
    await received.wait()

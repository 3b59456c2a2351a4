"""A small event loop on edge-triggered epoll.

asyncio's futures, handles and level-triggered selectors cost more per connection than the system calls
do. Here a task is a coroutine that is resumed whenever anything happens to one of its sockets, and
looks for itself: `while not ready: await loop.pause(deadline)`. A needless wake-up is harmless.
"""

import heapq
import logging
import os
import select
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from math import inf
from typing import Any

log = logging.getLogger(__name__)

_TICKS_PER_SECOND = 500
_READ_EVENTS = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLPRI | select.EPOLLET
_EVENTS_PER_POLL = 256


class Expired(Exception):
    """The deadline of a `pause` has passed."""


class Task:
    __slots__ = ("coroutine", "tick")

    def __init__(self, coroutine: Coroutine[float, None, None] | None) -> None:
        self.coroutine = coroutine  # None once it has ended
        self.tick = 0  # when its timer fires; 0 if it has none


class Watched:
    """A descriptor of the current task, and what epoll has said of it. Its user clears the two flags."""

    __slots__ = ("_polls_writes", "events", "fd", "loop", "readable", "task", "writable")

    def __init__(self, loop: "Loop", fd: int) -> None:
        self.loop = loop
        self.fd = fd
        self.task = loop.current
        self.readable = False
        self.writable = True
        self.events = 0  # every event so far
        self._polls_writes = False
        loop.epoll.register(fd, _READ_EVENTS)
        loop.watched[fd] = self

    def write_blocked(self) -> None:
        self.writable = False
        # Most connections never fill a buffer, and so are spared the wake-ups.
        if not self._polls_writes:
            self._polls_writes = True
            self.loop.epoll.modify(self.fd, _READ_EVENTS | select.EPOLLOUT)

    def unwatch(self) -> None:
        self.loop.epoll.unregister(self.fd)
        del self.loop.watched[self.fd]


class Loop:
    def __init__(self) -> None:
        self.now = time.monotonic()
        self.epoll = select.epoll()
        self.watched: dict[int, Watched] = {}
        self.current = Task(None)
        self._tasks: set[Task] = set()
        self._ready: dict[Task, None] = {}
        # Timers by tick: nearly all are cancelled, which here is a set removal.
        self._sleepers: dict[int, set[Task]] = {}
        self._ticks: list[int] = []
        self._calls: deque[Callable[[], None]] = deque()
        self._doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._doorbell_lock = threading.RLock()  # a signal handler may re-enter
        self._closed = False
        self.spawn(self._answer_calls())

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> Task:
        task = Task(coroutine)
        self._tasks.add(task)
        self._ready[task] = None
        return task

    def wake(self, task: Task) -> None:
        self._ready[task] = None

    def cancel(self, task: Task) -> None:
        """End another task where it is paused; its `finally` blocks run now."""
        coroutine = task.coroutine
        self._forget(task)
        if coroutine:
            coroutine.close()

    def call_from_any_thread(self, function: Callable[[], None]) -> None:
        with self._doorbell_lock:
            if not self._closed:
                self._calls.append(function)
                os.eventfd_write(self._doorbell, 1)

    @types.coroutine
    def pause(self, deadline: float = inf) -> Generator[float, None, None]:
        """Wait until something happens, or raise Expired if the deadline has already passed."""
        if self.now >= deadline:
            raise Expired
        yield deadline

    @types.coroutine
    def give_way(self) -> Generator[float, None, None]:
        """Let the other tasks have their turn."""
        self._ready[self.current] = None
        yield inf

    async def sleep(self, seconds: float) -> None:
        deadline = self.now + seconds
        while self.now < deadline:
            await self.pause(deadline)

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Run until `main` returns, then cancel what is left and release the loop."""
        task = self.spawn(main)
        try:
            while task.coroutine:
                self._poll()
                self._resume_ready()
        finally:
            for leftover in list(self._tasks):
                self.cancel(leftover)
            with self._doorbell_lock:
                self._closed = True
                os.close(self._doorbell)
            self.epoll.close()

    def _poll(self) -> None:
        ready, ticks, watched = self._ready, self._ticks, self.watched
        while ticks and not self._sleepers[ticks[0]]:
            del self._sleepers[heapq.heappop(ticks)]
        if ready:
            timeout = 0.0
        elif ticks:
            timeout = max(0.0, ticks[0] / _TICKS_PER_SECOND - time.monotonic())
        else:
            timeout = -1
        # No task runs until all events are noted, so none can land on a reused descriptor.
        for fd, events in self.epoll.poll(timeout, _EVENTS_PER_POLL):
            source = watched[fd]
            source.events |= events
            if events != select.EPOLLOUT:
                source.readable = True
            if events != select.EPOLLIN:
                source.writable = True
            ready[source.task] = None
        self.now = time.monotonic()
        while ticks and ticks[0] <= self.now * _TICKS_PER_SECOND:
            for task in self._sleepers.pop(heapq.heappop(ticks)):
                task.tick = 0
                ready[task] = None

    def _resume_ready(self) -> None:
        batch, self._ready = self._ready, {}
        for task in batch:
            if task.coroutine is None:
                continue
            self.current = task
            try:
                deadline = task.coroutine.send(None)
            except StopIteration:
                self._forget(task)
            except Exception:
                log.exception("a task of the relay failed")
                self._forget(task)
            else:
                tick = 0 if deadline == inf else int(deadline * _TICKS_PER_SECOND) + 1
                if tick != task.tick:
                    self._set_timer(task, tick)

    def _set_timer(self, task: Task, tick: int) -> None:
        if task.tick:
            self._sleepers[task.tick].remove(task)
        task.tick = tick
        if tick:
            if tick not in self._sleepers:
                self._sleepers[tick] = set()
                heapq.heappush(self._ticks, tick)
            self._sleepers[tick].add(task)

    def _forget(self, task: Task) -> None:
        self._set_timer(task, 0)
        self._tasks.discard(task)
        task.coroutine = None

    async def _answer_calls(self) -> None:
        doorbell = Watched(self, self._doorbell)
        while True:
            if doorbell.readable:
                doorbell.readable = False
                os.eventfd_read(self._doorbell)
            while self._calls:
                try:
                    self._calls.popleft()()
                except Exception:
                    log.exception("a call into the relay failed")
            await self.pause()

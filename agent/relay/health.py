"""Whether an exit works: a state machine with no I/O, and time as an argument.

Traffic that cannot reach the exit counts against it directly. Anything that the exit says, or fails to
say, might be the destination's doing, so it only brings a check forward, and checks decide.

With no targets to connect to, a check is a ping. That shows that the exit answers and no more, so 403
and 5xx never condemn such an exit, 407 is taken at its word, and only traffic can take that back.
"""

from dataclasses import dataclass
from math import inf

from agent.relay.exits import Checks
from agent.relay.reasons import DIAL_REASONS, Failure, Reason

FAILED_CONNECTIONS_TO_CONDEMN = 3
FAILED_CHECKS_TO_CONDEMN = 2
_LONGEST_BACKOFF = 20  # intervals; for an exit that nobody is waiting for

_SLOW_TO_FAIL = frozenset({Reason.SILENT, Reason.UNREACHABLE, Reason.DNS})
_SEEN_BY_PING = DIAL_REASONS | {Reason.SILENT}


@dataclass(frozen=True, slots=True)
class HealthReport:
    exit: str
    mark: int
    healthy: bool | None  # None: nothing speaks against it, but it has carried nothing yet
    reason: Reason | None = None
    message: str = ""


class ExitHealth:
    def __init__(self, checks: Checks, *, watched: bool, now: float, jitter: float = 1.0) -> None:
        """`jitter`, just under 1, shortens every wait, so that many relays fall out of step."""
        self.healthy: bool | None = None
        self.failure: Failure | None = None  # set exactly while it is condemned
        self.next_check = now if watched else inf
        self._has_targets = bool(checks.targets)
        self._interval = checks.interval * jitter
        self._routine_gap = self._interval if watched else inf
        self._longest_backoff = self._interval * (1 if watched else _LONGEST_BACKOFF)
        self._backoff = 0.0
        self._failed_connections = 0
        self._failed_checks = 0
        self._last_check = -inf
        self._next_trial = inf

    @property
    def in_doubt(self) -> bool:
        """Whether the next check could condemn it or restore it, and so should try every target."""
        return self._failed_checks > 0 or self.failure is not None

    def served(self, now: float) -> None:
        """It carried a connection, which is as good as a check and saves one."""
        self._restore(now)
        self.healthy = True

    def failed(self, failure: Failure, now: float) -> None:
        """A connection failed on it."""
        reason = failure.reason
        if reason is Reason.LOCAL_ERROR:
            return
        if reason in DIAL_REASONS or (reason is Reason.AUTH and not self._has_targets):
            self._failed_connections += 1
            if self.failure or self._failed_connections >= FAILED_CONNECTIONS_TO_CONDEMN:
                self._condemn(failure, now)
        self.suspect(reason, now)

    def suspect(self, reason: Reason, now: float) -> None:
        """Something happened that may or may not be its fault."""
        if self.failure is None and (self._has_targets or reason in _SEEN_BY_PING):
            self.next_check = min(self.next_check, max(now, self._last_check + self._interval / 3))

    def checked(self, failure: Failure | None, now: float) -> None:
        self._last_check = now
        if failure and failure.reason is Reason.LOCAL_ERROR:
            self.next_check = now + self._interval
        elif failure and (self._has_targets or failure.reason in _SEEN_BY_PING):
            self._failed_checks += 1
            if self.failure or self._failed_checks >= FAILED_CHECKS_TO_CONDEMN:
                self._condemn(failure, now)
                self._back_off(now)
            else:
                self.next_check = now + self._interval / 6
        elif self._has_targets:
            self.served(now)
        elif self.failure is None:
            self._failed_checks = 0
            self.next_check = now + self._routine_gap
        elif self.failure.reason in _SEEN_BY_PING:
            self._restore(now)
            self.healthy = None
        else:
            self._back_off(now)

    def takes_its_turn(self, now: float) -> bool:
        """Whether a new connection should try it at its place in the order."""
        if self.failure is None:
            return True
        self.next_check = min(self.next_check, max(now, self._last_check + self._interval))
        checks_can_restore = self._has_targets or self.failure.reason in _SEEN_BY_PING
        return not checks_can_restore and self._claim_trial(now)

    def is_last_resort(self, now: float) -> bool:
        """Whether a connection with nowhere else to go should try it, rather than be refused at once."""
        return self.failure is None or self.failure.reason not in _SLOW_TO_FAIL or self._claim_trial(now)

    def _claim_trial(self, now: float) -> bool:
        if now < self._next_trial:
            return False
        self._next_trial = now + self._interval
        return True

    def _restore(self, now: float) -> None:
        self.failure = None
        self._failed_connections = self._failed_checks = 0
        self._backoff = 0.0
        self.next_check = now + self._routine_gap

    def _condemn(self, failure: Failure, now: float) -> None:
        if self.failure is None:
            self._next_trial = now + self._interval
            self.next_check = min(self.next_check, now + self._interval / 3)
        self.healthy = False
        self.failure = failure

    def _back_off(self, now: float) -> None:
        self._backoff = min(self._backoff * 2 or self._interval / 3, self._longest_backoff)
        self.next_check = now + self._backoff

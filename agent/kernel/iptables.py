"""Keeps the iptables-legacy tables equal to a Ruleset. Importing this loads the legacy kernel modules."""

import ctypes
import fcntl
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import iptc

from agent.kernel.commands import run
from agent.kernel.detect import loaded_tables
from agent.kernel.ipsets import IpSets
from agent.kernel.iptables_rules import CHAIN_PREFIX, Ruleset, Table
from agent.kernel.netlink import KernelError

_BASIC_MATCHES = {"-s": "src", "-d": "dst", "-i": "in_interface", "-o": "out_interface", "-p": "protocol"}
_LOCK_SECONDS = 5
Place = tuple[int, str]


@contextmanager
def _xtables_lock() -> Iterator[None]:
    """python-iptables ignores the lock, and would write back a table that another program has changed."""
    with open(os.environ.get("XTABLES_LOCKFILE", "/run/xtables.lock"), "a") as lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise KernelError(
                        f"another program has held the xtables lock for {_LOCK_SECONDS} s"
                    ) from None
                time.sleep(0.002)
        yield


@contextmanager
def _opened(place: Place) -> Iterator[Any]:
    try:
        table = (iptc.Table if place[0] == 4 else iptc.Table6)(place[1], False)
        table.refresh()
        try:
            yield table
        finally:
            table.close()
    except (iptc.IPTCError, iptc.XTablesError) as error:
        raise KernelError(
            f"iptables-legacy refused a change to the IPv{place[0]} {place[1]} table: {error}"
        ) from error


@lru_cache(maxsize=16384)
def _compile(table: Any, text: str) -> Any:
    """An IPv4 rule in the kernel's format. Cached, since python-iptables takes a millisecond over one."""

    class Rule(iptc.Rule):  # type: ignore[misc]
        # Otherwise every table is loaded in search of a jump's chain.
        tables = (table,)

    rule, module, negation = Rule(), None, ""
    words = shlex.split(text)[::-1]
    while words:
        option, values = words.pop(), []
        if option == "!":
            negation = "!"
            continue
        while words and not words[-1].startswith(("-", "!")):
            values.append(words.pop())
        if option in _BASIC_MATCHES:
            setattr(rule, _BASIC_MATCHES[option], negation + values[0])
        elif option == "-m":
            module = rule.create_match(values[0])
        elif option in ("-j", "-g"):
            module = rule.create_target(values[0], goto=option == "-g")
        else:
            assert module is not None
            module.set_parameter(option[2:], [*negation, *values])
        negation = ""
    rule.final_check()
    return rule.rule


def _entries(table: Any, chain: str) -> Iterator[Any]:
    entry = table.first_rule(chain)
    while entry:
        yield entry
        entry = table.next_rule(entry)


def _target(table: Any, entry: Any) -> str:
    return str(table.get_target(entry).decode())


def _our_chains(table: Any) -> list[str]:
    return [chain.name for chain in table.chains if chain.name.startswith(CHAIN_PREFIX)]


def _reach(table: Any, hook: str) -> int:
    """How many of a chain's rules come before one that refuses everything."""

    def refuses_all(entry: Any) -> bool:
        header = bytes(entry.ip if hasattr(entry, "ip") else entry.ipv6)
        bare = entry.target_offset == ctypes.sizeof(entry) and not any(header)
        return bare and _target(table, entry) in ("DROP", "REJECT")

    return sum(1 for _ in takewhile(lambda entry: not refuses_all(entry), _entries(table, hook)))


def _misplaced_hooks(table: Any, wanted: Table) -> list[str]:
    misplaced = []
    for hook in ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"):
        targets = [_target(table, entry) for entry in _entries(table, hook)] if table.is_chain(hook) else []
        first, last = wanted.first.get(hook), wanted.last.get(hook)
        ours = [target for target in targets if target.startswith(CHAIN_PREFIX)]
        reached = targets[: _reach(table, hook)] if last else []
        # What follows our accept in filter does no harm, and Calico too wants to be last there.
        last_holds = not last or last in (reached if table.name == "filter" else reached[-1:])
        if (
            ours != [name for name in (first, last) if name]
            or (first and targets[0] != first)
            or not last_holds
        ):
            misplaced.append(hook)
    return misplaced


def _is_intact(table: Any, wanted: Table) -> bool:
    return not _misplaced_hooks(table, wanted) and all(
        table.is_chain(chain) and sum(1 for _ in _entries(table, chain)) == len(rules)
        for chain, rules in wanted.chains.items()
    )


class Edit(NamedTuple):
    """One line of iptables-restore."""

    command: str
    chain: str
    rule: str = ""
    # For -I, counted from 1.
    place: int = 0

    def __str__(self) -> str:
        return f"{self.command} {self.chain} {self.place or ''} {self.rule}"


def _edits(table: Any, old: Table, new: Table) -> Iterator[Edit]:
    present = _our_chains(table)
    yield from (Edit("-N", chain) for chain in new.chains if chain not in present)
    for chain, rules in new.chains.items():
        if chain not in present or old.chains.get(chain) != rules:
            yield Edit("-F", chain)
            yield from (Edit("-A", chain, rule) for rule in rules)
    for hook in _misplaced_hooks(table, new):
        targets = [_target(table, entry) for entry in _entries(table, hook)]
        yield from (Edit("-D", hook, f"-j {target}") for target in targets if target.startswith(CHAIN_PREFIX))
        if hook in new.last:
            others = sum(not target.startswith(CHAIN_PREFIX) for target in targets[: _reach(table, hook)])
            yield Edit("-I", hook, f"-j {new.last[hook]}", others + 1)
        if hook in new.first:
            yield Edit("-I", hook, f"-j {new.first[hook]}", 1)
    for command in ("-F", "-X"):
        yield from (Edit(command, chain) for chain in present if chain not in new.chains)


def _commit(table: Any, edits: list[Edit]) -> None:
    for edit in edits:
        match edit:
            case Edit("-N", chain):
                table.create_chain(chain)
            case Edit("-F", chain):
                table.flush_entries(chain)
            case Edit("-X", chain):
                table.delete_chain(chain)
            case Edit("-A", chain, rule):
                table.append_entry(chain, _compile(table, rule))
            case Edit("-I", chain, rule, place):
                table.insert_entry(chain, _compile(table, rule), place - 1)
            case Edit("-D", chain, rule):
                entry = _compile(table, rule)
                table.delete_entry(chain, entry, (ctypes.c_ubyte * len(entry))(*[0xFF] * len(entry)))
    table.commit()


def _write(changes: list[tuple[Place, Table, Table]]) -> bool:
    """Says whether the tables were as we had left them."""
    # libxtables can parse the rules of only one family in a process, so IPv6 goes through its own tool.
    ipv6_lines, intact = [], True
    with _xtables_lock():
        for place, old, new in changes:
            with _opened(place) as table:
                if not _is_intact(table, old):
                    old, intact = Table(), False
                edits = list(_edits(table, old, new))
                if edits and place[0] == 4:
                    _commit(table, edits)
                elif edits:
                    ipv6_lines += [f"*{place[1]}", *map(str, edits), "COMMIT\n"]
    if ipv6_lines:
        run("ip6tables-legacy-restore", "--noflush", f"--wait={_LOCK_SECONDS}", stdin="\n".join(ipv6_lines))
    return intact


class Iptables:
    def __init__(self) -> None:
        self._sets = IpSets()
        self._written: Ruleset | None = None

    def apply(self, ruleset: Ruleset) -> bool:
        """Says whether anything had to be written afresh."""
        written, self._written = self._written, None
        if written is None or written.sets != ruleset.sets:
            self._sets.fill(ruleset.sets)
            # A compiled rule holds its set's index, which a set of the same name may not have any more.
            _compile.cache_clear()
        leftovers = loaded_tables() if written is None else written.tables.keys()
        changes = [
            (
                place,
                written.tables.get(place, Table()) if written else Table(),
                ruleset.tables.get(place, Table()),
            )
            for place in dict.fromkeys([*ruleset.tables, *leftovers])
        ]
        intact = _write([(place, old, new) for place, old, new in changes if written is None or old != new])
        self._sets.destroy(
            (self._sets.sizes() if written is None else written.sets).keys() - ruleset.sets.keys()
        )
        self._written = ruleset
        return written is None or not intact

    def disturbed(self) -> bool:
        """Legacy iptables sends no events, so this has to be polled."""
        if self._written is not None and not self._is_intact(self._written):
            self._written = None
        return self._written is None

    def _is_intact(self, ruleset: Ruleset) -> bool:
        with _xtables_lock():
            for place, wanted in ruleset.tables.items():
                with _opened(place) as table:
                    if not _is_intact(table, wanted):
                        return False
        return not self._sets.incomplete(ruleset.sets)

    def unsteerable_packets(self) -> int:
        """Packets to Services with outside endpoints, which this firewall has to refuse."""
        total = 0
        for place in self._written.tables if self._written else ():
            if place[1] == "mangle":
                with _xtables_lock(), _opened(place) as table:
                    total += sum(entry.counters.pcnt for entry in _entries(table, "EGW-UNSTEERABLE"))
        return total

"""Keeps one nftables table equal to a Ruleset, by atomic transactions that carry only the difference."""

import ctypes
import re

from agent.kernel import netlink
from agent.kernel.netlink import KernelError
from agent.kernel.nftables_rules import Ruleset

TABLE = "inet egress-gateway"
_GET_GENERATION, _STATELESS_OUTPUT = 0xA10, 4
# A listing shows a link by name while it exists and by index afterwards.
_LINK_IN_KEY = re.compile(r' \. ("[^"]*"|\d+) :')


def transaction(old: Ruleset, new: Ruleset) -> str:
    """The commands that turn one into the other."""
    declare, clear, fill, drop = [], [], [], []
    for name, (hook, rules) in new.chains.items():
        if old.chains.get(name) != (hook, rules):
            declare.append(f"add chain {TABLE} {name}" + (f" {{ {hook}; }}" if hook else ""))
            clear += [f"flush chain {TABLE} {name}"] if name in old.chains else []
            fill += [f"add rule {TABLE} {name} {rule}" for rule in rules]
    for name, (type_, elements) in new.sets.items():
        kind = "map" if ":" in type_ else "set"
        old_type, before = old.sets.get(name, (None, {}))
        if old_type != type_:
            declare.append(f"add {kind} {TABLE} {name} {{ type {type_}; }}")
            clear += [f"flush {kind} {TABLE} {name}"] if name in old.sets else []
        if gone := [key for key, value in before.items() if elements.get(key) != value]:
            clear.append(f"delete element {TABLE} {name} {{ {', '.join(gone)} }}")
        if added := [
            f"{key} : {value}" if value else key
            for key, value in elements.items()
            if before.get(key) != value
        ]:
            fill.append(f"add element {TABLE} {name} {{ {', '.join(added)} }}")
    for name in old.sets.keys() - new.sets.keys():
        drop.append(f"delete set {TABLE} {name}")
    for name in old.chains.keys() - new.chains.keys():
        clear.append(f"flush chain {TABLE} {name}")
        drop.append(f"delete chain {TABLE} {name}")
    commands = declare + clear + fill + drop
    return "".join(f"{command}\n" for command in [f"add table {TABLE}", *commands]) if commands else ""


class Nftables:
    """Calls libnftables in this process: starting `nft` would take most of a new pod's wait."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnftables.so.1")
            self._socket = netlink.Netlink(netlink.NETFILTER)
            self._generation()
        except OSError as error:
            raise KernelError(
                f"nftables is not usable ({error}); it needs libnftables, nf_tables and NET_ADMIN"
            ) from error
        self._library.nft_ctx_new.restype = ctypes.c_void_p
        self._library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        self._library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p(self._library.nft_ctx_new(0))
        self._library.nft_ctx_buffer_output(self._context)
        self._library.nft_ctx_buffer_error(self._context)
        self._library.nft_ctx_output_set_flags(self._context, _STATELESS_OUTPUT)
        self._written: Ruleset | None = None
        # The generation up to which the table is known to be ours, and how it read then.
        self._trusted, self._listing = 0, ""
        self.foreign_changes = 0

    def _run(self, commands: str) -> str:
        failed = self._library.nft_run_cmd_from_buffer(self._context, commands.encode())
        output: str = self._library.nft_ctx_get_output_buffer(self._context).decode()
        errors = self._library.nft_ctx_get_error_buffer(self._context).decode()
        if failed:
            raise KernelError(f"nftables refused: {' '.join(errors.split())[:400]}")
        return output

    def _generation(self) -> int:
        """Grows by one with every transaction on this node, whoever makes it."""
        (body,) = self._socket.ask(_GET_GENERATION, 0, bytes(4))
        return int.from_bytes(netlink.attributes(body, 4)[1])

    def _list(self) -> str:
        if f"table {TABLE}\n" not in self._run("list tables inet"):
            return ""
        return " ".join(_LINK_IN_KEY.sub(" . :", self._run(f"list table {TABLE}")).split())

    def apply(self, ruleset: Ruleset) -> bool:
        """Says whether the table had to be written afresh."""
        if self._generation() != self._trusted:
            self.disturbed()
        written, self._written = self._written, None
        if written is None:
            self._trusted = self._generation()
            self._rewrite(ruleset)
        elif commands := transaction(written, ruleset):
            self._run(commands)
        if written != ruleset:
            self._trusted, self._listing = self._trusted + 1, ""
        self._written = ruleset
        return written is None

    def _rewrite(self, ruleset: Ruleset) -> None:
        listing = self._list()
        found = Ruleset(
            chains=dict.fromkeys(re.findall(r"\bchain (\S+) \{", listing), ("unknown", ())),
            sets=dict.fromkeys(re.findall(r"\b(?:set|map) (\w+) \{ type", listing), ("unknown", {})),
        )
        try:
            # In place, because a packet can slip between a base chain and its replacement.
            self._run(transaction(found, ruleset))
        except KernelError:
            self._run(f"add table {TABLE}\ndelete table {TABLE}\n{transaction(Ruleset(), ruleset)}")

    def disturbed(self) -> bool:
        """Whether another program may have changed the table."""
        generation = self._generation()
        self.foreign_changes += generation != self._trusted
        if self._written is not None and (generation != self._trusted or not self._listing):
            listing = self._list()
            if generation == self._trusted:
                self._listing = listing if self._generation() == generation else ""
            elif listing and listing == self._listing:
                self._trusted = generation
            else:
                self._written = None
        return self._written is None

    def remove_all(self) -> None:
        self._run(f"add table {TABLE}\ndelete table {TABLE}")

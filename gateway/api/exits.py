"""EgressExit: an upstream HTTP CONNECT proxy."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from gateway.api.gateway import EgressGateway
from gateway.api.model import (
    HOST_PATTERN,
    PORT_PATTERN,
    READY_COLUMNS,
    CIDRText,
    Column,
    Kind,
    Labels,
    Model,
    ObjectName,
    Resource,
    Status,
    checked_text,
    rule,
    validations,
)
from gateway.api.policy import EgressPolicy
from gateway.api.selectors import Selector, admits

_WITH_PORT = f"{HOST_PATTERN}:{PORT_PATTERN}"
_PORT_OPTIONAL = f"{HOST_PATTERN}(:{PORT_PATTERN})?"
CheckTarget = Annotated[
    str,
    checked_text(
        f"self.matches('^((tcp://)?{_WITH_PORT}/?|https?://{_PORT_OPTIONAL}(/[^ ]*)?)$')",
        "must be tcp://HOST:PORT, HOST:PORT or https://HOST",
        max_length=1024,
    ),
]


class ExitHealthCheck(Model):
    targets: Annotated[tuple[CheckTarget, ...], Field(max_length=16)] = ()
    """What checks ask the proxy to CONNECT to, such as tcp://example.com:443. Any one passing is healthy.
    Absent means that checks only see whether the proxy answers."""


class ExitSpec(Model):
    # The rules sit here and not on the field, so that a refusal does not repeat the URL.
    model_config = Model.model_config | {
        "json_schema_extra": validations(
            rule(
                "!self.url.contains('@')",
                "must not hold credentials; put them in a Secret and name it in spec.credentialsSecret",
                "url",
            ),
            rule(
                "self.url.contains('@')"
                f" || self.url.trim().lowerAscii().matches('^(https?://{_PORT_OPTIONAL}|{_WITH_PORT})/?$')",
                "must be http://HOST:PORT, https://HOST:PORT or HOST:PORT, with an IPv6 address in brackets",
                "url",
            ),
        )
    }

    url: Annotated[str, Field(max_length=1024)]
    """The proxy: http://HOST:PORT, https://HOST:PORT or HOST:PORT."""
    credentials_secret: ObjectName | None = None
    """A Secret in the controller's namespace, with the keys proxy-user and proxy-pass, or a url that holds
    both."""
    ca_bundle: Annotated[str, Field(max_length=524_288)] = ""
    """PEM certificates to trust for an https:// proxy. Absent means the system's."""
    namespace_selector: Selector | None = None
    """The namespaces whose EgressPolicies may use this exit. {} means all; absent means none."""
    public_addresses: Annotated[tuple[CIDRText, ...], Field(max_length=1024)] = ()
    """The addresses or CIDRs that partners see traffic come from, as the proxy's operator states them."""
    health_check: ExitHealthCheck = Field(default_factory=ExitHealthCheck)
    """How the proxy is checked."""


class Checker(Model):
    """A node that checks the exit on everyone's behalf."""

    node: str
    """The node."""
    policy: str = ""
    """The policy whose address it checks from. Empty means the node's own."""


class ExitStatus(Status):
    checkers: tuple[Checker, ...] = ()
    """The few nodes that make routine checks."""


class EgressExit(Resource):
    """An upstream HTTP proxy that policies can send their traffic through."""

    KIND = Kind("EgressExit", "egressexits")
    SHORT_NAME = "egx"
    COLUMNS = (Column("URL", ".spec.url"), *READY_COLUMNS)

    spec: ExitSpec
    """Where the proxy is, how to log in, and who may use it."""
    status: ExitStatus = Field(default_factory=ExitStatus)
    """Whether it works."""

    def admits(self, policy: EgressPolicy, namespaces: Mapping[str, Labels]) -> bool:
        return admits(self.spec.namespace_selector, policy.metadata.namespace, namespaces)


def usable_exits(
    policy: EgressPolicy, exits: Mapping[str, EgressExit], namespaces: Mapping[str, Labels]
) -> tuple[str, ...]:
    names = dict.fromkeys(policy.spec.exits)
    return tuple(name for name in names if name in exits and exits[name].admits(policy, namespaces))


def is_authorised(
    policy: EgressPolicy,
    gateways: Mapping[str, EgressGateway],
    exits: Mapping[str, EgressExit],
    namespaces: Mapping[str, Labels],
) -> bool:
    """Whether an administrator has let this policy's namespace use what it needs."""
    if policy.spec.address_count == 0:
        return bool(usable_exits(policy, exits, namespaces))
    return policy.spec.gateway in gateways and gateways[policy.spec.gateway].admits(policy, namespaces)

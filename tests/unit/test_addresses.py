import random
from ipaddress import ip_address

import pytest

from gateway.api.addresses import AddressSet, parse_span, record_name
from gateway.api.transit import Transit, address_index


@pytest.mark.parametrize(
    ("typed", "cidrs"),
    [
        ("198.51.100.7", ["198.51.100.7/32"]),
        (" 198.51.100.7/24 ", ["198.51.100.0/24"]),
        ("2001:0DB8:0000:0000:0000:0000:0000:0010/124", ["2001:db8::10/124"]),
        ("203.0.113.10 - 203.0.113.12", ["203.0.113.10/31", "203.0.113.12/32"]),
    ],
)
def test_reads_what_people_type(typed, cidrs):
    assert list(AddressSet.parse([typed]).cidrs()) == cidrs


@pytest.mark.parametrize(
    ("typed", "says"), [("10.0.0.9-10.0.0.1", "write 10.0.0.1-10.0.0.9"), ("10.0.0.1-::9", "mixes")]
)
def test_a_bad_range_gets_its_remedy(typed, says):
    with pytest.raises(ValueError, match=says):
        parse_span(typed)


def test_the_families_never_join():
    both = AddressSet.parse(["0.0.0.0/0", "::/0"])
    assert both.cidrs() == ("0.0.0.0/0", "::/0")
    assert ip_address("::1") not in both.only(4)


@pytest.mark.parametrize("seed", range(20))
def test_set_operations_agree_with_plain_sets(seed):
    chance = random.Random(seed)
    for _ in range(50):
        one, other = (
            AddressSet.of(tuple(sorted(chance.choices(range(60), k=2))) for _ in range(chance.randrange(4)))
            for _ in "ab"
        )
        assert set(one | other) == set(one) | set(other)
        assert set(one - other) == set(one) - set(other)
        assert set(one & other) == set(one) & set(other)
        assert {n for n in range(61) if ip_address(n) in one} == set(map(int, one))
        assert AddressSet.parse(one.cidrs()) == one


def test_record_names_have_no_colons():
    assert record_name(ip_address("2001:DB8::10")) == "2001-0db8-0000-0000-0000-0000-0000-0010"


def test_a_transit_address_holds_both_indexes():
    transit = Transit("250.0.0.0/7", "fd00::/96")
    highest = transit.address(4, 8191, 4095)
    assert str(highest) == "251.255.255.255"
    assert transit.holds(highest.packed) and not transit.holds(ip_address("252.0.0.0").packed)
    assert address_index(transit.address(6, 77, 1234).packed) == 1234

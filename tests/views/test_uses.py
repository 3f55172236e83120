"""Views in text, conditions, keys, handlers and Python, against what shop.cc is known to do."""

import pytest

import bpfload
from tests.script.workload import entries, events, script
from tests.views.test_cpp import build

pytestmark = pytest.mark.root
LONG = "a customer with a long name"


@pytest.fixture
def shop():
    return build("shop.cc", "g++ -O1")


@pytest.mark.also_guest("6.1")
def test_text(cli, shop):
    lines = cli("probe", "order *o tags if len(o->lines) == 2", "--", shop).stdout.splitlines()
    assert [line.partition(" order ")[2] for line in lines] == [
        f'o={{customer="{LONG}", lines=[{{item="item 0", amount=1}}, {{item="item 1", amount=2}}], '
        'amounts=[1, 2], discount=0, done=on_done} tags=["web", "even"]'
    ]


def test_what_is_cut_is_marked(cli, shop):
    arguments = "order o->customer o->amounts o->lines tags if len(o->lines) > 9", "--", shop
    (row,) = cli("probe", "--json", *arguments).rows("hit")
    assert row["truncated"] == ["customer", "amounts", "lines"]
    assert row["args"]["customer"] == "z" * 256 and row["args"]["amounts"] == [*range(1, 33)]
    lines = row["args"]["lines"]
    assert len(lines) > 20
    assert lines == [{"item": f"item {n}", "amount": n + 1} for n in range(len(lines))]
    text = cli("probe", "--list-size", 2, "--string-size", 7, *arguments).stdout
    assert 'customer="zzzzzzz"... amounts=[1, 2, ... 998 more]' in text
    (row,) = cli("probe", "--json", "--list-size", 1000, "order o->amounts", *arguments[1:]).rows()[
        -1:
    ]
    assert row["args"]["amounts"] == [*range(1, 1001)] and "truncated" not in row


def test_keys_are_equal_by_their_contents(shop):
    def counts(by, **options):
        with bpfload.probe("order", binary=shop, by=by, **options) as query:
            query.spawn([shop]).wait()
            return [([*count.key.values()], count.count, count.sum) for count in query.counts()]

    assert counts("tags") == [([["web", "even"]], 4, None), ([["web", "odd"]], 2, None)]
    assert counts("o->customer", where="o->customer ~ 'a*'", sum="len(o->lines)") == [
        ([LONG], 3, 6),
        (["ann"], 2, 4),
    ]
    assert counts("o->discount", where="o->discount") == [([0], 1, None), ([10], 1, None)]
    assert counts("tags[1]", where="o->discount > 5", sum="o->discount") == [(["odd"], 1, 10)]


def test_a_list_is_one_key_of_a_script(cli, shop, tmp_path):
    body = f"""
        seen = Counter()

        @on("order", binary="{shop}")
        def enter(o):
            if len(o.amounts) <= 2:
                seen[o.amounts] += 1
                print(o.amounts)
    """
    output = cli("run", script(tmp_path, body), "--", shop).stdout
    lines = [" ".join(line.split()) for line in output.splitlines() if line]
    assert lines[:5] == ["[]", "[1]", "[1, 2]", "seen:", "AMOUNTS COUNT"]
    assert set(lines[5:]) == {"[] 1", "[1] 1", "[1, 2] 1"}


@pytest.mark.also_guest
@pytest.mark.slow_on("6.1", "6.12")
def test_handlers(cli, shop, tmp_path):
    body = f"""
        customers, by_tags, totals = Counter(), Counter(), Hash()

        @on("order", binary="{shop}", max_loops=8)
        def enter(o, tags):
            by_tags[tags] += 1
            if len(o.lines) > 4:
                return
            customers[o.customer] += 1
            total = 0
            for line in o.lines:
                total += line.amount
            totals[len(o.lines)] = total
            if o.discount > 5 and o.discount and tags[-1] == "odd":
                amounts = o.amounts
                emit(last=o.lines[-1], amounts=amounts, discount=o.discount + 1)
            if o.discount == "nullopt" and not o.lines:
                emit(order=o[0].customer.startswith("a cust"))

        @on("order%return", binary="{shop}")
        def leave(o, tags):
            passed = tags
            if len(o.lines) == 1:
                emit(tags=tags, first=passed[0])
    """
    result = cli("run", "--json", script(tmp_path, body), "--", shop)
    assert not result.rows("gap")
    assert entries(result, "customers") == {LONG: 3, "ann": 2}
    assert entries(result, "totals") == {0: 0, 1: 1, 2: 3, 3: 6, 4: 10}
    tagged = [(row["key"], row["value"]) for row in result.rows() if row.get("map") == "by_tags"]
    assert tagged == [(["web", "even"], 4), (["web", "odd"], 2)]
    assert events(result) == [
        {"order": True},
        {"tags": ["web", "odd"], "first": "web"},
        {"last": {"item": "item 2", "amount": 3}, "amounts": [1, 2, 3], "discount": 11},
    ]


def test_members_are_still_there(cli, shop):
    definition = "order n=o->customer._M_string_length raw=o->discount:raw b=o->amounts:bytes"
    row = cli("probe", "--json", definition, "--", shop).rows("hit")[2]["args"]
    assert (row["n"], row["b"]) == (len(LONG), "0100000002000000")
    assert "_M_engaged" in str(row["raw"])

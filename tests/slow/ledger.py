"""Keeps what a collector has accepted, and checks the public views against it."""

from collections import Counter

from harness import Store
from simulation import HOUR_S, Shipment

BY_STACK = """WITH by_stack AS MATERIALIZED (
    SELECT event, stack_id, sum(count) AS count, sum(weight) AS weight FROM samples GROUP BY 1, 2)
"""
HOT_VIEWS = {
    "SELECT event, folded, count, weight FROM hot_stacks": BY_STACK + """
        SELECT event, folded, sum(count), sum(weight)
        FROM by_stack CROSS JOIN stacks USING (stack_id) GROUP BY 1, 2""",
    "SELECT event, function, module, self_count, total_count, self_weight, total_weight "
    "FROM hot_functions": BY_STACK + """
        SELECT event, function, module, sum(count * is_leaf), sum(count), sum(weight * is_leaf),
               sum(weight)
        FROM by_stack CROSS JOIN stack_functions USING (stack_id) GROUP BY 1, 2, 3"""}


def require_equal(what: str, found: Counter, expected: Counter) -> None:
    wrong = [f"{key}: {found[key]}, not {expected[key]}"
             for key in found.keys() | expected.keys() if found[key] != expected[key]]
    assert not wrong, f"{len(wrong)} of {what} are wrong:\n" + "\n".join(sorted(wrong)[:10])


def check_hot_views(store: Store) -> None:
    rows = {}
    for hot, worked_out in HOT_VIEWS.items():
        view = hot.split()[-1]
        rows[view] = store.rows(hot)
        require_equal(f"the rows of {view}", Counter(rows[view]), Counter(store.rows(worked_out)))
    assert (sum(count for _, _, count, _ in rows["hot_stacks"])
            == store.value("SELECT sum(count) FROM samples")), "some samples have no stack"


def sampled_by_host(store: Store) -> Counter:
    return Counter(dict(store.rows("SELECT host, sampled FROM hosts")))


class Ledger:
    def __init__(self):
        self.counts, self.weights = Counter(), Counter()
        self.sampled, self.lost = Counter(), Counter()  # By host, and by (hour, host).

    def add(self, *shipments: Shipment) -> None:
        for shipment in shipments:
            key = shipment.key
            self.counts[key] += shipment.count
            self.weights[key] += shipment.weight
            self.sampled[key.host] += shipment.count + shipment.lost
            self.lost[key.hour, key.host] += shipment.lost

    def check(self, store: Store, since: int = 0) -> None:
        """Requires exact totals in each hour from `since` on, and in `hosts` for all time."""
        def recent(totals: Counter) -> Counter:
            return Counter({key: total for key, total in totals.items() if key[0] >= since})

        hour = f"time / {HOUR_S} * {HOUR_S}"
        rows = store.rows(
            f"SELECT {hour}, host, service, labels ->> 'pod', labels ->> 'version', event, "
            "sum(count), sum(weight) FROM samples WHERE time >= ? "
            "GROUP BY 1, host, service, labels, event", since)
        require_equal("the counts", Counter({row[:6]: row[6] for row in rows}), recent(self.counts))
        require_equal("the weights", Counter({row[:6]: row[7] for row in rows}),
                      recent(self.weights))
        losses = store.rows(f"SELECT {hour}, host, sum(count) FROM losses WHERE time >= ? "
                            "GROUP BY 1, 2", since)
        require_equal("the losses", Counter({row[:2]: row[2] for row in losses}), recent(self.lost))
        require_equal("the hosts' totals", sampled_by_host(store), self.sampled)

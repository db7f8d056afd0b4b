"""The metrics about forwarding come from memory, so a scrape never opens the database."""

import re
import socket

from harness import Collector, wait_for
from test_security import fetch


def forwarding_metrics(collector):
    text = fetch(collector, None, "/metrics")[1].decode()
    return dict(re.findall(r"(?m)^farstack_forward_(\w+) (.*)", text))


def test_a_scrape_does_not_open_the_database(tmp_path):
    expected = {"backlog": "0", "failing": "1", "dropped_samples_total": "0"}
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # It never listens, so forwarding fails.
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        with Collector(tmp_path / "data", "--clickhouse", url) as collector:
            wait_for(lambda: forwarding_metrics(collector) == expected, "a failed attempt")
            database = tmp_path / "data/farstack.db"
            moved = database.rename(tmp_path / "data/moved.db")
            try:
                assert forwarding_metrics(collector) == expected
            finally:
                moved.rename(database)

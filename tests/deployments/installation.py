"""Runs the commands of docs/deployment.md in a guest, and reads what its services have stored."""

import json
import re
import shlex
import time
from pathlib import Path

MANUAL = Path(__file__).resolve().parents[2] / "docs/deployment.md"
COLLECTOR_NAME = "profiler.example.org"
AGENT, COLLECTOR = "farstack-agent", "farstack-collector"
DATA = "/var/lib/farstack"
PROFILE_TIMEOUT_S = 900


def eventually(check, *arguments):
    """Repeats a check until it passes. While the whole guest is sampled, new binaries and names
    are nearly always pending, so waiting for an idle collector would take too long."""
    deadline = time.monotonic() + PROFILE_TIMEOUT_S
    while True:
        time.sleep(10)
        try:
            return check(*arguments)
        except AssertionError:
            if time.monotonic() > deadline:
                raise


def shell_blocks(heading):
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", MANUAL.read_text(), re.M | re.S)[1]
    return re.findall(r"^```sh\n(.*?)^```", section, re.M | re.S)


def with_editor(block):
    """Adds a function `editor`, which does what the comment on the block's call of it says."""
    edits = []
    for instruction in re.findall(r"^editor .*# (.*)", block, re.M):
        for step in instruction.split("; "):
            verb, keys = step.split(" ", 1)
            for key in re.split(", | and ", keys):
                edits.append({"uncomment": f"s/^#{key} =/{key} =/",
                              "set": f"s/^{key} = .*/{key} = {COLLECTOR_NAME}/"}[verb])
    return f'editor() {{ sed -i {shlex.quote(";".join(edits))} "$1"; }}\n{block}'


class Installation:
    """A collector and an agent in one guest."""

    def __init__(self, machine):
        self.machine, self.run, self.wait_for = machine, machine.run, machine.wait_for
        self.run(f"""echo '127.0.0.1 {COLLECTOR_NAME}' >>/etc/hosts
                     echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/yes
                     rm -f /var/lib/apt/lists/*Packages*  # Reading them is slow in emulation.""")

    def follow(self, heading, packages="current", block=0):
        """Runs a block of the manual, in a folder with the packages from that folder of /share."""
        return self.run(f"""mkdir -p /srv/{packages}; cd /srv/{packages}
                            cp /share/{packages}/*.deb .
                            [ ! -d keys ] || cp keys/ca.pem keys/*.token .
                            {with_editor(shell_blocks(heading)[block])}""")

    def install(self, packages):
        """Returns the output of the steps on a host."""
        self.follow("The collector", packages)
        return self.follow("Each host", packages).stdout

    def sample_events(self, *events):
        self.run(f"""sed -i '/^event =/d' /etc/farstack/agent.conf
                     printf 'event = %s\\n' {shlex.join(events)} >>/etc/farstack/agent.conf
                     systemctl restart {AGENT}""")
        self.wait_for_journal(AGENT, "sampling;")

    def property(self, unit, name):
        return self.run(f"systemctl show --value -p {name} {unit}").stdout.strip()

    def journal(self, unit):
        return self.run(f"journalctl -b -o cat -u {unit}").stdout

    def wait_for_journal(self, unit, text):
        """Waits until the latest start of the unit has logged the text."""
        start = self.property(unit, "InvocationID")
        self.run(f"grep -q {shlex.quote(text)} "
                 f"<(journalctl --follow -n all _SYSTEMD_INVOCATION_ID={start} 2>&1)")

    def rows(self, query):
        text = self.run(f"sqlite3 -readonly -cmd '.timeout 60000' -json {DATA}/farstack.db "
                        f"{shlex.quote(query)}").stdout
        return [tuple(row.values()) for row in json.loads(text or "[]")]

    def settle(self):
        """Waits until everything that has been sampled so far is stored and named."""
        self.run(f"""query="SELECT max(time) > $EPOCHSECONDS FROM coverage"
                     until [[ $(sqlite3 -readonly {DATA}/farstack.db "$query") == 1 ]]; do
                         sleep 5
                     done
                     farstack status --data {DATA} --wait""")

    def stacks(self, condition, measure="count"):
        """Returns the totals by folded stack."""
        return dict(self.rows(f"SELECT folded, sum({measure}) FROM samples JOIN stacks "
                              f"USING (stack_id) WHERE {condition} GROUP BY 1"))

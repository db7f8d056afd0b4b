"""SECRET: tests/e2e/test_privacy.py replaces that word, and gives it as an argument too."""

import os
import sys
import time

CONSTANT = "SECRET"


def work(value):
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        sorted([value] * 20, key=lambda item, default="SECRET": item + "SECRET")
    time.sleep(0.02)


class Vault:
    """SECRET"""

    def keep_secret(self, argument: "SECRET", default=b"SECRET"):  # noqa: F821
        """SECRET"""
        local = {argument: os.environ["PASSWORD"], "wide": "€SECRET", "wider": "🔑SECRET"}
        self.member = number = int.from_bytes(default[:8], "little")  # SECRET
        exec("def evaluated(value):\n 'SECRET'\n work(value + 'SECRET')\nevaluated('SECRET')",
             {"work": work})
        eval("work('SECRET')")
        try:
            raise ValueError(argument)
        except ValueError:
            work(argument)
        yield local, number


print(*Vault().keep_secret(sys.argv[1]).__next__()[0])

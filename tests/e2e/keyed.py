"""A small fleet for the tests of `top --by`, whose samples differ in every key."""

from planted import START, Module, Planter, user

CODEC, ZIP, LIBC = Module("libcodec.so"), Module("libzip.so"), Module("libc.so.6")
# These labels are named like columns, like other keys, or like a list of keys.
ODD_LABELS = ["count", "2024", "percent", "function", "module", "host", "samples", "self_count",
              "a,b"]
START_UP = ("_start", user("__libc_start_main", module=LIBC), "main")
SERVE = (*START_UP, "run", "loop", "serve")


def planter():
    """Each of the two libraries has a function `pack`. web2 is sampled for half as long as web1.

    `run` and `loop` only pass their cost on. `serve` divides its cost, `encode` and `archive` call
    into a library, and `parse` and `render` share their callee."""
    shop = {(*SERVE, "encode", user("pack", 5, CODEC)): 10,
            (*SERVE, "encode", user("pack", 6, CODEC), user("crc", 9, CODEC)): 20,
            (*SERVE, "archive", user("pack", 5, ZIP)): 40,
            (*SERVE, "parse", "copy"): 16, (*SERVE, "render", "copy"): 14}
    odd = {key: f"v{number}" for number, key in enumerate(ODD_LABELS)}
    result = Planter()
    for host, time, zone in ("web1", START, "a"), ("web1", START + 10, "b"), ("web2", START, "a"):
        result.add(shop, host=host, time=time, service="shop", labels=odd | {"zone": zone})
    result.add({(*START_UP, "sweep", "sweep", "copy"): 60, (*START_UP, "tick"): 40}, service="cron",
               comm="cron", thread="timer", pid=7, labels=odd | {"zone": "a"})
    return result

"""Makes up batches, where more are needed than real programs give in the time."""

import random

from wire import Batch, varints

PROGRAMS, DEPTH, SHARED_ADDRESSES, CODE_SITES = 4, 20, 100, 50_000


class Synthesizer:
    """Frame-pointer samples of programs without files. A third have a new leaf in every batch."""

    def __init__(self, samples: int, seconds: int):
        self._generator = random.Random(1)
        self._fresh = samples // 3
        self._templates = [self._template(samples, seconds) for _ in range(PROGRAMS)]

    def _template(self, samples: int, seconds: int) -> dict:
        """It lacks its last addresses, the leaves that change."""
        batch = Batch()
        batch.binary(0, self._generator.randbytes(20), "/opt/server")
        for index in range(SHARED_ADDRESSES):
            batch.address(0, 4096 + 64 * index)
        for sample in range(samples):
            chain = self._generator.sample(range(SHARED_ADDRESSES), DEPTH)
            if sample < self._fresh:
                chain[0] = SHARED_ADDRESSES + sample
            batch.add_chain(chain)
        return batch.fields | batch.columns | {"seconds": seconds}

    def body(self, host: int, start: int) -> dict:
        template = self._templates[host % PROGRAMS]
        leaves = b"".join(varints(0, 16 * self._generator.randrange(CODE_SITES))
                          for _ in range(self._fresh))
        return template | {"host": f"host{host}", "start": start,
                           "addresses": template["addresses"] + leaves}

"""The sender's promise that pages still hold what it offered.

Pages are read off the step loop, and over `ipc` by another process, so a room can close and its pages be reused in
the middle of a read. The table lives in shared memory: a reader checks it after copying, with no round trip.
"""

from collections.abc import Sequence

LEASE_SLOTS = 1 << 16
LEASE_TABLE_BYTES = LEASE_SLOTS * 8


def lease_holds(table: Sequence[int], lease: int) -> bool:
    return table[lease % LEASE_SLOTS] == lease


class Leases:
    def __init__(self, table: "memoryview[int]") -> None:
        self.table = table
        self._last_lease = 0

    def grant(self) -> int:
        """A number that was never used before. The caller keeps fewer than `LEASE_SLOTS` at once."""
        self._last_lease += 1
        while self.table[self._last_lease % LEASE_SLOTS]:
            self._last_lease += 1
        self.table[self._last_lease % LEASE_SLOTS] = self._last_lease
        return self._last_lease

    def revoke(self, lease: int) -> None:
        self.table[lease % LEASE_SLOTS] = 0

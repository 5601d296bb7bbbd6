"""Happens-before checking with vector clocks.

The work itself runs at once, in program order, so its results are always right. What is checked is that a real card
would have had to keep that order: between two uses of one allocation, and between a use and the moment at which the
caching allocator may hand the memory out again.
"""

import itertools


class Timeline:
    """A stream, or the host. `clock[other]` is how much of `other`'s work is known to be over."""

    _ids = itertools.count(1)

    def __init__(self, name):
        self.id = next(self._ids)
        self.name, self.clock = f"{name} {self.id}", {}

    def join(self, clock):
        for timeline, time in clock.items():
            self.clock[timeline] = max(self.clock.get(timeline, 0), time)

    def is_after(self, timeline, time):
        return self.clock.get(timeline, 0) >= time


class Memory:
    def __init__(self, owner):
        self.owner = owner  # the stream whose later allocations may take this memory once it is freed
        self.recorded, self.reads, self.writes = set(), {}, {}


class Checker:
    def __init__(self):
        self.host, self.races = Timeline("host"), []

    def access(self, timeline, name, reads, writes):
        timeline.join(self.host.clock)
        time = timeline.clock[timeline] = timeline.clock.get(timeline, 0) + 1
        for memory in {*reads, *writes}:
            earlier = [*memory.writes.items(), *(memory.reads.items() if memory in writes else ())]
            for other, (when, what) in earlier:
                if not timeline.is_after(other, when):
                    self.races.append(f"{name} on {timeline.name} does not wait for {what} on {other.name}")
            (memory.writes if memory in writes else memory.reads)[timeline] = time, name

    def free(self, memory):
        for other, (when, what) in [*memory.reads.items(), *memory.writes.items()]:
            safe = other in memory.recorded or memory.owner.is_after(other, when) or self.host.is_after(other, when)
            if not safe:
                self.races.append(f"memory of {memory.owner.name} is freed while {what} on {other.name} may use it")

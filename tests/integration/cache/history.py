"""Checks a journal of reads and increments. Each key is a counter, so later means larger."""

import bisect
import collections
import itertools

Event = collections.namedtuple("Event", "key operation start_time end_time value")


def parse_journal(text):
    """Ignores a last line that is still being written."""
    lines = (line.split() for line in text.split("\n")[:-1])
    return [Event(key, operation, *map(int, numbers)) for key, operation, *numbers in lines]


def find_stale_reads(events):
    """Returns the reads with a lower value than an operation that ended before they started."""
    stale_reads = []
    for key in {event.key for event in events}:
        key_events = sorted((event for event in events if event.key == key),
                            key=lambda event: event.end_time)
        end_times = [event.end_time for event in key_events]
        read_lower_bounds = [0, *itertools.accumulate((event.value for event in key_events), max)]
        stale_reads += [
            event for event in key_events if event.operation == "read"
            and event.value < read_lower_bounds[bisect.bisect_left(end_times, event.start_time)]]
    return stale_reads


def find_lost_updates(events):
    """Returns each (key, value) that more than one acknowledged increment produced."""
    writes = collections.Counter((event.key, event.value)
                                 for event in events if event.operation == "write")
    return [write for write, count in writes.items() if count > 1]

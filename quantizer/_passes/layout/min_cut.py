"""The minimum cut of a flow network (Edmonds and Karp, 1972)."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

SOURCE, SINK = "source", "sink"

Edge = tuple[Hashable, Hashable, float]  # Paid for if its start is on the source's side and its end is not.


def source_side(edges: Iterable[Edge]) -> set[Hashable]:
    """Of all the cheapest cuts, the one with the fewest vertices on this side."""
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(lambda: defaultdict(int))
    for start, end, capacity in edges:
        room[start][end] += capacity
    while True:
        parents: dict[Hashable, Hashable] = {SOURCE: SOURCE}
        pending = deque[Hashable]([SOURCE])
        while pending and SINK not in parents:
            vertex = pending.popleft()
            for neighbour, left in room[vertex].items():
                if left > 0 and neighbour not in parents:
                    parents[neighbour] = vertex
                    pending.append(neighbour)
        if SINK not in parents:
            return set(parents)
        path, vertex = list[tuple[Hashable, Hashable]](), SINK
        while vertex != SOURCE:
            path.append((parents[vertex], vertex))
            vertex = parents[vertex]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow

"""The graph as a railway map, a row for each vertex, which stays as narrow as the number of values alive at once."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from planish.cli.inspecting.markup import tag
from planish.cli.inspecting.report import Vertex

# In pixels. Lanes move closer together, down to the least, so that the map stays within the widest.
ROW = 28
_LANE, _WIDEST, _LEAST_LANE, _MARGIN = 18, 360, 4, 16


def lanes_of(vertices: Sequence[Vertex]) -> list[int]:
    """Give each vertex a lane, which it keeps down to its last reader, which may take the lane over."""
    last_reader = {source: row for row, vertex in enumerate(vertices) for source in vertex.reads}
    busy_until: list[int] = []
    lanes: list[int] = []
    for row, vertex in enumerate(vertices):
        ending = [lanes[source] for source in vertex.reads if last_reader[source] == row]
        free = [lane for lane, end in enumerate(busy_until) if end < row]
        lanes.append(min(ending or free, default=len(busy_until)))
        busy_until[lanes[-1] : lanes[-1] + 1] = [last_reader.get(row, row)]
    return lanes


def draw(vertices: Sequence[Vertex], colors: Sequence[str]) -> Element:
    """Draw the dots and tracks. `colors` has a class for each vertex."""
    lanes = lanes_of(vertices)
    last = max(lanes, default=0)
    pitch = max(min(_LANE, _WIDEST // max(last, 1)), _LEAST_LANE)
    places = [(_MARGIN + lane * pitch, row * ROW + ROW // 2) for row, lane in enumerate(lanes)]
    edges = [
        tag("path", d=_track(places[source], places[row]), cls=colors[source], data_from=source, data_to=row)
        for row, vertex in enumerate(vertices)
        for source in vertex.reads
    ]
    dots = [
        tag("circle", cx=x, cy=y, r=5, cls=color)
        if vertex.role == "step"
        else tag("rect", x=x - 5, y=y - 5, width=10, height=10, cls=color)
        for vertex, (x, y), color in zip(vertices, places, colors)
    ]
    size = {"width": 2 * _MARGIN + last * pitch, "height": len(vertices) * ROW}
    return tag("svg", *edges, *dots, role="img", aria_label="Which step reads which", **size)


def _track(start: tuple[int, int], end: tuple[int, int]) -> str:
    """Lead a track down the source's lane, and across only in the reader's own row, where no other dot lies."""
    (x, y), (to_x, to_y) = start, end
    if x == to_x:
        return f"M{x} {y}V{to_y}"
    turn = min(abs(to_x - x), ROW // 2)
    return f"M{x} {y}V{to_y - turn}Q{x} {to_y} {x + turn * (1 if to_x > x else -1)} {to_y}H{to_x}"

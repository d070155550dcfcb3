"""The README's chart: a bar for each workload's speed-up."""

import statistics
from collections.abc import Mapping
from xml.sax.saxutils import escape

WIDTH, LABELS, ROW, TOP = 680, 230, 24, 40


def summary(title: str, speed_ups: Mapping[str, float]) -> str:
    ratios = speed_ups.values()
    return f"{title}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}"


def chart(sets: Mapping[str, Mapping[str, float]]) -> str:
    """An SVG picture that reads on light and dark pages. A row without a ratio is a set's heading."""
    rows: list[tuple[str, float]] = []
    for title, speed_ups in sets.items():
        rows += [(summary(title, speed_ups), 0), *sorted(speed_ups.items(), key=lambda item: -item[1])]
    unit, height = (WIDTH - LABELS - 60) / max(1, *(ratio for _, ratio in rows)), TOP + ROW * len(rows) + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"',
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Speed-up over the faster of onnxruntime and OpenVINO</text>',
    ]
    for row, (label, ratio) in enumerate(rows):
        y = TOP + row * ROW
        if not ratio:
            parts.append(f'<text x="12" y="{y + 16}" font-weight="bold" fill="#3f7cac">{escape(label)}</text>')
            continue
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{y + 1}" width="{ratio * unit:.0f}" height="{ROW - 6}" fill="#3f7cac"/>',
            f'<text x="{LABELS + ratio * unit + 6:.0f}" y="{y + 14}">{ratio:.2f}</text>',
        ]
    level = f"{LABELS + unit:.0f}"
    parts += [
        f'<path d="M{level} {TOP - 4}V{height - 26}" stroke="#222" stroke-dasharray="4 3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">equal speed</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])

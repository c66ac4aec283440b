"""Draw a trace's spans, for Perfetto or as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

_COLOURS = {"forward": "#3b7dd8", "backward": "#e08a2e", "weights": "#4a9d5b"}
_LEFT, _WIDTH, _ROW = 130, 760, 30


@dataclass
class Span:
    kind: str
    stage: int
    microbatch: int
    start: float
    end: float


def chrome_trace(spans: Sequence[Span], labels: Sequence[str]) -> dict[str, Any]:
    names = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": stage, "args": {"name": label}}
        for stage, label in enumerate(labels)
    ]
    events = [
        {
            "ph": "X",
            "name": f"{span.kind} {span.microbatch}",
            "cat": span.kind,
            "pid": 0,
            "tid": span.stage,
            "ts": span.start * 1e6,
            "dur": (span.end - span.start) * 1e6,
            "args": {"stage": span.stage, "microbatch": span.microbatch},
        }
        for span in spans
    ]
    return {"traceEvents": names + events, "displayTimeUnit": "ms"}


def svg(spans: Sequence[Span], labels: Sequence[str]) -> str:
    total = max((span.end for span in spans), default=0) or 1
    bottom = 10 + _ROW * len(labels)
    width, height = _LEFT + _WIDTH + 10, bottom + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    parts += [_text(8, 27 + _ROW * stage, label) for stage, label in enumerate(labels)]
    for span in spans:
        x, y = _LEFT + _WIDTH * span.start / total, 10 + _ROW * span.stage
        length = _WIDTH * (span.end - span.start) / total
        title = f"{span.kind} {span.microbatch}: {(span.end - span.start) * 1e3:.2f} ms"
        parts.append(_box(x, y, length, _ROW - 4, span.kind, title))
        if length > 8 * len(str(span.microbatch)):
            parts.append(_text(x + length / 2, y + 17, str(span.microbatch), "middle", "white"))
    kinds = {span.kind for span in spans}
    for position, kind in enumerate(filter(kinds.__contains__, _COLOURS)):
        x = _LEFT + 90 * position
        parts += [_box(x, bottom + 6, 12, 12, kind, kind), _text(x + 17, bottom + 16, kind)]
    parts.append(_text(_LEFT + _WIDTH, bottom + 16, f"{total * 1e3:.0f} ms", "end"))
    return "\n".join([*parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, kind: str, title: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{_COLOURS[kind]}" '
        f'stroke="white" stroke-width="0.5"><title>{escape(title)}</title></rect>'
    )


def _text(x: float, y: float, text: str, anchor: str = "start", fill: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{fill}">{escape(text)}</text>'

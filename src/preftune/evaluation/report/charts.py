"""Where things go in a chart, in per cent of its box. The page draws them, to any width and theme."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

Point = tuple[float, float]

_MOST_POINTS = 60
_MOST_DOTS = 12


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, values: Sequence[float], *, whole: bool = False, share: bool = False) -> Self:
        """With round ticks. With `whole` they are whole numbers, and the axis ends where the values do."""
        low, high = min(values), max(values)
        if high - low <= 1e-9 * abs(high):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        if share:
            low, high = max(low, 0), min(high, 1)
        power = 10.0 ** math.floor(math.log10((high - low) / 4))
        step = next(factor * power for factor in (1, 2, 5, 10) if 4 * factor * power >= high - low)
        if whole:
            step = max(1, step)
            return cls(
                low, high, [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
            )
        ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        ticks = [min(tick, 1) for tick in ticks if tick < 1 + step / 2] if share else ticks
        return cls(ticks[0], ticks[-1], ticks)

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


class Series(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: int
    dashed: bool = False


class Stroke(NamedTuple):
    series: Series
    line: list[Point]
    dots: list[Point]


@dataclass(frozen=True)
class Curves:
    title: str
    strokes: list[Stroke]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    averaged: bool

    @classmethod
    def of(cls, title: str, series: Sequence[Series], *, share: bool) -> Self | None:
        """None if there is no line to draw."""
        finite = [own._replace(points=[p for p in own.points if math.isfinite(p[1])]) for own in series]
        drawn = [(own, _thinned(own.points)) for own in finite if own.points]
        if all(len(points) < 2 for _, points in drawn):
            return None
        across = Axis.over([0, *(own.points[-1][0] for own, _ in drawn)], whole=True)
        up = Axis.over([value for _, points in drawn for _, value in points], share=share)
        strokes = []
        for own, points in drawn:
            line = [(across.place(step), round(100 - up.place(value), 2)) for step, value in points]
            strokes.append(Stroke(own, line, line if len(line) <= _MOST_DOTS else []))
        return cls(
            title,
            strokes,
            [(across.place(tick), f"{tick:,.0f}") for tick in across.ticks],
            [(100 - up.place(tick), tick_text(tick, share=share)) for tick in up.ticks],
            any(len(points) < len(own.points) for own, points in drawn),
        )


class Mark(NamedTuple):
    label: str
    value: float
    interval: list[float] | None
    colour: int | None = None


class Whisker(NamedTuple):
    mark: Mark
    text: str
    at: float
    ends: list[float]


@dataclass(frozen=True)
class Whiskers:
    """Metrics with their intervals, on one axis."""

    title: str
    rows: list[Whisker]
    ticks: list[tuple[float, str]]
    even: float | None
    """Where no difference would be."""

    @classmethod
    def of(cls, title: str, marks: Sequence[Mark], show: Callable[[float], str], even: float | None) -> Self:
        values = [value for mark in marks for value in (mark.value, *(mark.interval or []))]
        axis = Axis.over(values + ([] if even is None else [even]), share=even is not None)
        share = show(0).endswith("%")
        rows = [
            Whisker(mark, show(mark.value), axis.place(mark.value), [*map(axis.place, mark.interval or [])])
            for mark in marks
        ]
        ticks = [(axis.place(tick), tick_text(tick, share=share)) for tick in axis.ticks]
        return cls(title, rows, ticks, None if even is None else axis.place(even))


def tick_text(value: float, *, share: bool) -> str:
    return f"{100 * value:.4g}%" if share else f"{value:.5g}"


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Means of neighbours: single steps are mostly noise."""
    size = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in run), fmean(value for _, value in run)) for run in runs]

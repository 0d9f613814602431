"""The geometry of charts, for the macros in charts.html. Places are percentages of the plot, from its top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_POINTS = 600
MOST_BARS = 40


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]  # place and label


@dataclass(frozen=True)
class LineChart:
    x: Axis
    y: Axis
    lines: dict[str, str]  # by name, the `points` of an SVG polyline


@dataclass(frozen=True)
class Bar:
    left: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Histogram:
    x: Axis
    y: Axis
    bars: list[Bar]
    limit: int
    limit_place: float | None  # None when it lies so far out that the bars would be squeezed


def line_chart(series: dict[str, tuple[Sequence[float], Sequence[float]]], from_zero: bool = True) -> LineChart:
    """Lines by name, each as its steps and its values. Values that are not finite are left out."""
    points = {name: np.array(pair, float)[:, np.isfinite(pair[1])] for name, pair in series.items()}
    steps, values = np.concatenate([*points.values()], axis=1)
    x = _axis(0, steps.max(initial=1), whole=True, round_out=False)
    y = _axis(0 if from_zero or not len(values) else values.min(), values.max(initial=0))
    lines = {}
    for name, (xs, ys) in points.items():
        kept = _outline(ys)
        pairs = [f"{_place(x, a):.2f},{100 - _place(y, b):.2f}" for a, b in zip(xs[kept], ys[kept], strict=True)]
        lines[name] = " ".join(pairs * 2 if len(pairs) == 1 else pairs)  # a line of no length is drawn as a dot
    return LineChart(x, y, lines)


def histogram(lengths: np.ndarray, limit: int) -> Histogram:
    longest = int(lengths.max())
    shows_limit = limit <= 3 * longest
    end = max(longest, limit) if shows_limit else longest
    width = math.ceil(end / MOST_BARS)
    counts = np.bincount((lengths - 1) // width)
    x, y = _axis(0, 1.04 * (end + width), whole=True, round_out=False), _axis(0, 1.08 * counts.max(), whole=True)
    bars = []
    for index in np.flatnonzero(counts).tolist():
        low, high = index * width, min((index + 1) * width, end)
        span = f"{high:,}" if high == low + 1 else f"{low + 1:,} to {high:,}"
        label = f"{span} tokens: {counts[index]:,}"
        bars.append(Bar(_place(x, low), _place(x, high - low), _place(y, counts[index]), label))
    return Histogram(x, y, bars, limit, _place(x, limit) if shows_limit else None)


def _outline(values: np.ndarray) -> np.ndarray:
    """The indices of few enough points to draw, with both ends and every peak and trough among them."""
    indices = np.arange(len(values))
    if len(values) <= MOST_POINTS:
        return indices
    groups = np.array_split(indices, MOST_POINTS // 2 - 1)
    extremes = [group[pick(values[group])] for group in groups for pick in (np.argmin, np.argmax)]
    return np.unique([0, *extremes, len(values) - 1])


def _axis(low: float, high: float, whole: bool = False, round_out: bool = True) -> Axis:
    """Ticks at round numbers. `round_out` widens the range to end on ticks."""
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(each * power for each in (1, 2, 5, 10) if each * power * 5.001 >= high - low)
    gap = max(gap, 1) if whole else gap
    first, last = round(low / gap, 6), round(high / gap, 6)
    if round_out:
        first, last = math.floor(first), math.ceil(last)
        low, high = first * gap, last * gap
    values = [each * gap for each in range(math.ceil(first), math.floor(last) + 1)]
    return Axis(low, high, [(round(100 * (each - low) / (high - low), 2), _label(each)) for each in values])


def _label(value: float) -> str:
    if value >= 10_000:
        return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k"
    if 0 < value < 0.01:
        return np.format_float_scientific(value, precision=3, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:,g}"


def _place(axis: Axis, value: float) -> float:
    return round(float(100 * (value - axis.low) / (axis.high - axis.low)), 2)

"""Decides which texts share a row, and which rows share a forward pass."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from safeserve.core.layouts import PACKED, SINGLE

NARROWEST = 3  # Compilers treat a size of 1 as a case of its own, and BART shifts its row by one.
LEAST_LENGTH = 8  # A graph of the mode native has room for a text in every so many tokens.
_SMALLEST_BUCKET = 16
_MOST_BUCKET_ROWS = 64
_CHEAP_ROW, _NARROW_ROW = 16, 128


class Shape(NamedTuple):
    rows: int
    width: int


class Arrangement(NamedTuple):
    rows: list[list[int]]  # each row's texts, by index
    shape: Shape

    @property
    def order(self) -> list[int]:
        return [index for row in self.rows for index in row]


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _rounded_up(number: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12 and so on."""
    power = _power_of_two(number)
    return power * 3 // 4 if number <= power * 3 // 4 else power


@dataclass(frozen=True)
class Packer:
    """One text in each row."""

    layout: str
    max_tokens: int
    budget: int
    bucketed: bool = False  # CUDA graphs take only the shapes that were captured

    def arrange(self, lengths: list[int]) -> Iterator[Arrangement]:
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        start = 0
        while start < len(order):
            width = self._width(lengths[order[start]])
            end = min(len(order), start + self.most_rows(width))
            if (
                width > _CHEAP_ROW
            ):  # Rows come longest first. Once they would be half padding, a narrower pass is cheaper.
                end = next((row for row in range(start + 1, end) if 2 * lengths[order[row]] < width), end)
            count = _power_of_two(end - start) if self.bucketed else end - start
            yield Arrangement([[index] for index in order[start:end]], Shape(count, width))
            start = end

    def widths(self) -> list[int]:
        """The bucket widths."""
        return sorted({self._bucket(1 << power) for power in range(self.max_tokens.bit_length() + 1)})

    def buckets(self) -> list[Shape]:
        """Every shape that `arrange` can give when bucketed."""
        return [
            Shape(1 << power, width) for width in self.widths() for power in range(self.most_rows(width).bit_length())
        ]

    def most_rows(self, width: int) -> int:
        if self.layout == SINGLE:
            return 1
        rows = max(1, math.ceil(self.budget * 1.25 / width))  # a step's budget counts tokens, not their padding
        return min(_MOST_BUCKET_ROWS, _power_of_two(rows + 1) // 2) if self.bucketed else rows

    def _bucket(self, width: int) -> int:
        return min(max(_power_of_two(width), _SMALLEST_BUCKET), self.max_tokens)

    def _width(self, fill: int) -> int:
        if self.bucketed:
            return self._bucket(fill)
        return fill if self.layout == SINGLE else max(fill, NARROWEST)


@dataclass(frozen=True)
class TokenBuckets(Packer):
    """For native under CUDA graphs. A light load is one row that just holds it, and a heavier one is full rows."""

    end_to_end: bool = False  # a text may run on into the next row, so the width bounds only the longest text
    least_length: int = 1  # a shorter text takes this much room, which bounds the number of texts in a pass

    def arrange(self, lengths: list[int]) -> Iterator[Arrangement]:
        left = sorted((min(max(each, self.least_length), self.max_tokens), at) for at, each in enumerate(lengths))
        total = sum(size for size, _ in left)
        while total > self.max_tokens:
            width = next(each for each in self._row_widths() if each >= left[-1][0])
            most = self.most_rows(width)
            rooms = [most * width] if self.end_to_end else [width] * most
            rows = [_take_longest(left, room) for room in rooms if left]
            taken = sum(size for row in rows for size, _ in row)
            count = math.ceil(taken / width) if self.end_to_end else len(rows)
            yield Arrangement([[at for _, at in row] for row in rows], Shape(_rounded_up(count), width))
            total -= taken
        if left:
            yield Arrangement([[at for _, at in left]], Shape(1, self._bucket(total)))

    def widths(self) -> list[int]:
        return sorted({self._bucket(tokens) for tokens in range(1, self.max_tokens + 1)})

    def buckets(self) -> list[Shape]:
        shapes = {Shape(1, width) for width in self.widths()}
        for width in self._row_widths():
            most = self.most_rows(width)
            counts = range(min(self.max_tokens // width + 1, most), most + 1)
            shapes |= {Shape(_rounded_up(count), width) for count in counts}
        return sorted(shapes)

    def most_rows(self, width: int) -> int:
        return _rounded_up(math.ceil(self.budget / width))

    def _row_widths(self) -> list[int]:
        return sorted({min(_NARROW_ROW, self.max_tokens), self.max_tokens})

    def _bucket(self, width: int) -> int:
        return min(max(_rounded_up(width), _SMALLEST_BUCKET), self.max_tokens)


def native_buckets(longest: int, budget: int, end_to_end: bool = False) -> TokenBuckets:
    return TokenBuckets(PACKED, longest, budget, bucketed=True, end_to_end=end_to_end, least_length=LEAST_LENGTH)


def _take_longest(left: list[tuple[int, int]], room: int) -> list[tuple[int, int]]:
    """Out of a sorted list of sizes and indices, again and again the longest text that still fits."""
    taken = []
    while fitting := bisect.bisect(left, (room + 1, -1)):
        taken.append(left.pop(fitting - 1))
        room -= taken[-1][0]
    return taken

"""Convolve long sequences of log counts, with every entry keeping its relative accuracy.

An FFT is accurate only beside the largest entry, and summing logs term by term is slow. But
multiplying both sequences by `exp(theta * index)` commutes with convolution and moves the peak to
wherever we like. Around each peak, ordinary sums of positive numbers do the work.
"""

import heapq
from collections.abc import Iterable

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import logsumexp

_KEPT = -120.0  # terms this far below a peak are dropped,
_TRUSTED = -70.0  # which leaves sums above this exact to rounding
_WHOLE_RANGE = 650.0


def product(powers: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
    """The convolution of each sequence with itself so many times, and of all of those."""
    waiting = [np.zeros(1)]
    for sequence, power in powers:
        for bit in range(power.bit_length()):
            sequence = convolve(sequence, sequence) if bit else sequence
            waiting += [sequence] * (power >> bit & 1)
    heap = [(len(sequence), tie, sequence) for tie, sequence in enumerate(waiting)]
    heapq.heapify(heap)
    while len(heap) > 1:
        _, tie, a = heapq.heappop(heap)
        _, _, b = heapq.heappop(heap)
        heapq.heappush(heap, (len(a) + len(b), tie, convolve(a, b)))
    return heap[0][2]


def convolve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`log(exp(a) * exp(b))`, where `-inf` stands for a count of zero."""
    result = np.full(len(a) + len(b) - 1, -np.inf)
    at_a = np.flatnonzero(a > -np.inf)
    at_b = np.flatnonzero(b > -np.inf)
    if not (len(at_a) and len(at_b)):
        return result
    spread = np.ptp(a[at_a]) + np.ptp(b[at_b])
    if spread < _WHOLE_RANGE and len(a) * len(b) < 2**24:
        with np.errstate(divide="ignore"):
            return np.log(np.convolve(np.exp(a - a.max()), np.exp(b - b.max()))) + a.max() + b.max()

    size = 1 << len(result).bit_length()
    ways = np.fft.irfft(np.fft.rfft(a > -np.inf, size) * np.fft.rfft(b > -np.inf, size))
    wanted = ways[: len(result)] > 0.5
    # The slopes of the result's concave envelope are those of the two envelopes, merged.
    slopes = -np.sort(
        -np.concatenate([_envelope_slopes(a, at_a), _envelope_slopes(b, at_b), [-np.inf]])
    )
    origin, reach = at_a[0] + at_b[0], 0
    while wanted.any():
        first = int(wanted.argmax())
        # Aim past the first missing entry by most of what the last peak covered to its right.
        aim = min(first + 3 * reach // 4 - origin, len(slopes) - 2)
        theta = -slopes[aim] if aim >= 0 else 0.0
        from_a, top_a, near_a = _peak(a, theta)
        from_b, top_b, near_b = _peak(b, theta)
        sums = np.convolve(near_a, near_b)
        good = np.flatnonzero(sums > np.exp(_TRUSTED))
        where = good + from_a + from_b
        result[where] = np.log(sums[good]) + top_a + top_b - theta * good
        wanted[where] = False
        if wanted[first] and reach == 0:  # far below the envelope, where no tilt can lift it
            for k in np.flatnonzero(wanted[: max(int(where[-1]), first) + 1]).tolist():
                i = np.arange(max(0, k - len(b) + 1), min(k, len(a) - 1) + 1)
                result[k], wanted[k] = logsumexp(a[i] + b[k - i]), False
        reach = 0 if wanted[first] else max(int(where[-1] - origin - aim), 0)
    return result


def _peak(logs: np.ndarray, theta: float) -> tuple[int, float, np.ndarray]:
    """Where the tilted sequence's peak starts, its log scale there, and its scaled values."""
    tilted = logs + theta * np.arange(len(logs))
    first, last = np.flatnonzero(tilted > tilted.max() + _KEPT)[[0, -1]]
    near = logs[first : last + 1] + theta * np.arange(last + 1 - first)
    return (
        int(first),
        float(near.max()),
        np.exp(np.where(near > near.max() + _KEPT, near - near.max(), -np.inf)),
    )


def _envelope_slopes(logs: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The slope of the least concave majorant over each unit step."""
    gaps = np.diff(at)
    if not len(gaps):
        return np.empty(0)
    return np.repeat(
        isotonic_regression(np.diff(logs[at]) / gaps, weights=gaps, increasing=False).x, gaps
    )

"""The range of each channel that gives the least error on data like the calibration data.

A wider range rounds more coarsely, and a narrower one clips. Where a channel has many values, that
favours clipping its few largest. Where it has few, it favours a margin for the larger ones that
other data will bring.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncc.base.dtypes import Array
from nncc.check.accuracy.measure import outliers_among

LEVELS = 255
OUTLYING = 2  # A sample is an outlier if it is so many times as large as nearly all the others.
TAIL = 8  # The so many largest values show how fast the tail falls off.
# Only each sample's extremes are known. Their neighbours are clipped too, and large values matter
# more than others, so a clipped extreme counts so many times.
CLIPPING = 8
# The bound is on most samples, not on their mean. So a sample that is clipped counts no more than
# so many times its rounding error, however far it is off.
SPOILED = 200
FOLDS = 4
_CAUTIONS = np.array([1, 4, 1 / 3, 1 / 10])  # the weights of unseen samples that are tried
_ENDS = np.arange(-6, 14, 0.5)  # that are tried, in widths of the tail from the largest value


@dataclass(frozen=True)
class Extremes:
    """By sample and channel, and then by channel."""

    lows: Array
    highs: Array
    positions: Array  # how many values of a sample they are the extremes of
    importance: Array


def ordinary_samples(groups: Sequence[Extremes]) -> Array:
    """All but the outliers, which are at most as many as may be beyond the bound."""
    spare, scores = outliers_among(len(groups[0].lows)), []
    for x in groups:
        sizes = np.sqrt(np.square(np.maximum(x.highs, -x.lows)) @ x.importance)
        scores.append(sizes / (np.sort(sizes)[-1 - spare] or np.inf))
    worst = np.max(scores, 0)
    return np.asarray(worst <= max(OUTLYING, np.sort(worst)[-1 - spare]))


def best_range(x: Extremes, ordinary: Array) -> tuple[Array, Array, float]:
    """Each channel's low and high end, and what clipping adds to the squared error of other data.

    Cross-validation shows how much caution the tails of this tensor deserve.
    """
    lows, highs = _ranges(x, ordinary)
    if ordinary.sum() < 2 * FOLDS:
        return lows[0], highs[0], 0
    folds, clipping = np.arange(len(ordinary)) % FOLDS, np.zeros(len(_CAUTIONS))
    for fold in range(FOLDS):
        low, high = (ends[:, None] for ends in _ranges(x, ordinary & (folds != fold)))
        least, most = (y[ordinary & (folds == fold)] for y in (x.lows, x.highs))
        excess = np.square((most - high).clip(min=0)) + np.square((low - least).clip(min=0))
        clipping += (excess / x.positions).sum(1) @ x.importance / ordinary.sum()
    rounding = np.square((highs - lows) / LEVELS) / 12 @ x.importance
    best = int((rounding + CLIPPING * clipping).argmin())
    return lows[best], highs[best], float(clipping[best])


def _ranges(x: Extremes, chosen: Array) -> tuple[Array, Array]:
    """By caution and channel, from the chosen samples."""
    lows, highs = x.lows[chosen], x.highs[chosen]
    samples = len(np.unique(highs.sum(1)))
    values = samples * x.positions
    # A channel with few values may differ from the others only by chance.
    weighted = x.importance * np.square(np.maximum(highs, -lows)).mean(0)
    with np.errstate(all="ignore"):
        doubt = np.nan_to_num(np.sqrt(weighted.mean() / x.importance / values))
    doubt = doubt.clip(max=np.maximum(highs, -lows).max() / np.sqrt(values))
    low = -_ends(-lows, highs.max(0), doubt, x.positions, samples)
    high = _ends(highs, -lows.min(0), doubt, x.positions, samples)
    return low.clip(min=0) if lows.min() >= 0 else low, high


def _ends(peaks: Array, other: Array, doubt: Array, positions: Array, samples: int) -> Array:
    """It takes one more sample to exceed the largest peak by an exponential tail."""
    largest = -np.sort(-peaks, 0)[: 2 * TAIL]
    top = largest[: TAIL + 1]
    width = np.hypot((top - top[-1]).sum(0) / max(len(top) - 1, 1), doubt)
    ends, steps = largest[0] + _ENDS[:, None] * width, _ENDS[:, None]
    rounding = np.square((ends + other) / LEVELS) / 12
    # How likely the next sample is to be clipped, and its mean squared excess if it is.
    chance = np.exp(-steps.clip(min=0))
    excess = np.square(width) * np.where(steps < 0, steps**2 - 2 * steps + 2, 2)
    # A range of no width has no rounding error, and must not make clipping free too.
    spoiled = SPOILED * np.maximum(rounding, np.square(2 * width / LEVELS) / 12)
    unseen = chance * np.minimum(CLIPPING * excess / positions, spoiled)
    seen = sum(np.square((row - ends).clip(min=0)) for row in largest) * CLIPPING / positions
    best = (rounding + (seen + _CAUTIONS[:, None, None] * unseen) / samples).argmin(1)
    return np.asarray(np.take_along_axis(ends, best, 0))

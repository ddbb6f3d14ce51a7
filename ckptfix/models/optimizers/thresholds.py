"""How well states must fit layers for each decision. docs/optimizer-order.md has the measurements."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

FITS = 0.5  # From this mean fit up, layers hold their own states.
FOREIGN = 0.35  # A component whose mean fit is below this, by a standard error, holds the states of other weights.
MARGIN = 0.4  # By this much, and by two standard errors, one order must fit better than another where they differ.
FEWEST_LAYERS = 3  # A mean over fewer layers decides nothing.

# These are for orders that no release had.
STRAY = 0.6  # Layers that fit worse than this on average may have their states elsewhere.
TRADE_FIT = 0.7  # To trade states, layers must reach this fit,
TRADE_GAIN = 0.8  # and single layers must gain this on average.
DOUBT_GAIN = 0.4  # A trade that would gain this on average leaves the order in doubt.
STAY = 0.2  # In an assignment, a layer gets this bonus for the slot that it has, unless most states are astray.
LEAD = 0.1  # The best assignment must lead every other by this much for each layer on which they differ.
BALANCE_NOISE = 0.01  # In an assignment, balances that lack less than about this count as equally close.
SETTLED_LEAD = 0.1  # A layer and a state are settled early if each is the other's best aligned by this much,
SETTLED_CLOSENESS = 0.5  # and they are this close.
LOW_RANK_LAYERS = 8  # Below rank 4, a change that repeats in every block must move at least so many layers.


def is_clear_gain(scores: Sequence[float], rival_scores: Sequence[float]) -> bool:
    """Return whether some layers fit well, and clearly better than the same layers do in a rival order."""
    if len(scores) < FEWEST_LAYERS:
        return False
    gains = [score - rival_score for score, rival_score in zip(scores, rival_scores, strict=True)]
    return fmean(scores) >= FITS and fmean(gains) >= max(MARGIN, 2 * standard_error(gains))


def standard_error(sample: Sequence[float]) -> float:
    """Return the standard error of the sample's mean."""
    return float(np.std(sample, ddof=1)) / math.sqrt(len(sample))

"""The arithmetic that the host does. Each function sees one passage, so no batch changes a bit."""

import math

import numpy as np
from numpy.typing import NDArray

from greenroom.models.pooling.recipe import Mode, ScoreActivation

Floats = NDArray[np.floating]

_LEAST_NORM = 1e-12  # As in torch's `normalize`.


def pool(states: Floats, mode: Mode, skipped_tokens: int) -> Floats:
    """`states` has a row for each token."""
    rows = states[skipped_tokens:]
    match mode:
        case "cls" | "lasttoken":
            vector = rows[0 if mode == "cls" else -1]
        case "max":
            vector = rows.max(axis=0)
        case "mean" | "mean_sqrt_len_tokens":
            vector = rows.sum(axis=0, dtype=np.float64) / (len(rows) if mode == "mean" else math.sqrt(len(rows)))
        case "weightedmean":
            weights = np.arange(skipped_tokens + 1.0, len(states) + 1)
            vector = (rows * weights[:, None]).sum(axis=0) / weights.sum()
    return np.asarray(vector)


def normalized(vector: Floats) -> Floats:
    wide = vector.astype(np.float64)
    return wide / max(math.sqrt(np.square(wide).sum()), _LEAST_NORM)


def activated(logits: Floats, activation: ScoreActivation) -> Floats:
    wide: Floats = logits.astype(np.float64)
    if activation == "softmax":
        wide = np.exp(wide - np.logaddexp.reduce(wide))
    elif activation == "sigmoid":
        wide = np.exp(-np.logaddexp(0, -wide))
    return wide

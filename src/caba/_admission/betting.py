"""A mixture of constant bets against the hypothesis that the mean difference is at most a threshold.

    E_n(x, q) = Σ_g v_g · Π_i [1 − f_g + f_g·(1 + x_i)/(1 + q)]

Under the hypothesis each product is a nonnegative supermartingale, so by Ville's inequality E ever reaches
1/α with probability at most α. That needs pairs counted in an order that is unrelated to their outcomes.
"""

import numpy as np

from caba._admission.sample import Floats, Sample

BETS = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
WEIGHTS = np.array([0.02, 0.02, *[0.08] * 9, 0.24])
LOG_WEIGHTS = np.log(WEIGHTS)
# Stands for log 0, so that a loss that never occurs adds nothing, where 0·∞ would be NaN.
_RUIN = -1e200


def log_returns(differences: Floats, threshold: float, bets: Floats = BETS) -> Floats:
    """What each difference does to each bet's log wealth: shape (differences, bets)."""
    returns = 1 - bets + bets * ((1 + differences[:, None]) / (1 + threshold))
    return np.asarray(np.log(returns, out=np.full_like(returns, _RUIN), where=returns > 0))


def log_mixture(log_wealth: Floats) -> Floats:
    """Log E from the bets' log wealth on the last axis. The bets are summed, never maximised."""
    weighted = log_wealth + LOG_WEIGHTS
    top = weighted.max(axis=-1, keepdims=True)
    return np.asarray(top[..., 0] + np.log(np.exp(weighted - top).sum(axis=-1)))


def log_e_value(sample: Sample, threshold: float) -> float:
    """Log E after all the pairs of a sample."""
    return float(log_mixture(sample.counts @ log_returns(sample.values, threshold)))

"""Every divergence and contract, written the slow and obvious way."""

import math
from fractions import Fraction

import numpy as np
from scipy.spatial.distance import jensenshannon
from scipy.special import rel_entr, softmax

DIVERGENCES = {
    "forward-kl": lambda p, q: rel_entr(p, q).sum(),
    "reverse-kl": lambda p, q: rel_entr(q, p).sum(),
    "symmetric-kl": lambda p, q: rel_entr(p, q).sum() + rel_entr(q, p).sum(),
    "jensen-shannon": lambda p, q: 0.0 if np.allclose(p, q, rtol=1e-7, atol=0) else jensenshannon(p, q) ** 2,
    "total-variation": lambda p, q: np.abs(p - q).sum() / 2,
}
CONTRACTS = {
    "worst-position": {},
    "anchor-mean": {},
    "anchor-sum": {},
    "violations": {"violations": 2},
    "quantile": {"quantile": 0.8},
    "mean": {},
    "exact-match": {},
    "bits": {},
    "free-corrections": {},
}


def corrected(p, q, label):
    if label < 0 or q[label] <= p[label]:
        return p
    share = (q[label] - p[label]) / (1 - p[label])
    return (1 - share) * p + share * np.eye(len(p))[label]


def figure(contract, divergence, anchors, violations=None, quantile=None):
    """Each anchor is a list of positions, and each of those is (logits before, logits after, label)."""
    measure = DIVERGENCES[divergence]
    anchors = [[(softmax(a), softmax(b), label) for a, b, label in own] for own in anchors]
    if any(np.isnan(q).any() for own in anchors for _, q, _ in own):
        return math.nan
    scores = [[measure(p, q) for p, q, _ in own] for own in anchors]
    worst = sorted(map(max, scores))
    answers = [[(p, q, y if y >= 0 else p.argmax()) for p, q, y in own] for own in anchors]
    match contract:
        case "worst-position":
            return worst[-1]
        case "anchor-mean":
            return max(map(np.mean, scores))
        case "anchor-sum":
            return max(map(sum, scores))
        case "violations":
            return worst[-1 - violations] if len(worst) > violations else 0
        case "quantile":
            return worst[math.ceil(Fraction(str(quantile)) * len(worst)) - 1]
        case "mean":
            return np.mean(list(map(np.mean, scores)))
        case "exact-match":
            before = sum(all(p.argmax() == y for p, _, y in own) for own in answers)
            return (before - sum(all(q.argmax() == y for _, q, y in own) for own in answers)) / len(answers)
        case "bits":
            with np.errstate(divide="ignore"):
                return np.mean([np.mean([np.log2(p[y] / q[y]) for p, q, y in own]) for own in answers])
    return max(min(measure(p, q), measure(corrected(p, q, y), q)) for own in anchors for p, q, y in own)

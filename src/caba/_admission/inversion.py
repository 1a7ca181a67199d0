"""P(Σ c_i·G_i ≤ 0) for independent gamma variables, in time linear in their number, from the safe side.

With S the sum, M its moment generating function and λ > 0 short of M's first pole,

    P(S ≤ 0) = (1/π) ∫₀^∞ Re[ M(−λ − it) / (λ + it) ] dt.

By Poisson summation, the trapezoid rule with step 2π/L gives Σ_k e^(−λkL)·P(S ≤ kL) over all integers k.
The term k = 0 is the answer and the others are positive, so the step can only make the result too large.
A bound on the nodes left out is then added. Rounding aside, the result is never below the true probability.
"""

import math

import numpy as np
from numpy.typing import NDArray

from caba._admission.sample import Floats

# Each source of excess is held to about e^-28, relative to the result.
_DIGITS = 28.0
_MOST_NODES = 2**18
_SERIES_RADIUS = 0.5
_BLOCK = 4096


def probability_not_positive(weights: Floats, shapes: Floats) -> float:
    """An upper bound on P(Σ weights_i·Gamma(shapes_i) ≤ 0), tight unless a few weights dwarf all the rest.

    Args:
        weights: Shape (n,), of both signs.
        shapes: Shape (n,), positive.
    """
    if weights @ shapes < -40 * math.sqrt(weights**2 @ shapes):
        return 1.0

    def log_moment(tilt: float) -> float:
        return -float(np.log1p(tilt * weights) @ shapes)

    pole = -1 / float(weights.min())
    tilt = _saddle_point(weights, shapes, pole)
    log_scale = log_moment(tilt)
    if log_scale < -700:
        # Chernoff's bound is already at the end of the floats.
        return math.exp(-700)
    tilted = weights / (1 + tilt * weights)
    spread = math.sqrt(tilted**2 @ shapes)
    digits = _DIGITS + math.log1p(tilt * spread)

    # Chernoff's bound, at a further tilt, sizes the terms with k < 0.
    further = min((pole - tilt) * 0.8, 8 / spread)
    period = max((digits - log_scale) / tilt, (digits + log_moment(tilt + further) - log_scale) / further)
    step = 2 * math.pi / period

    nodes = math.ceil(8 / spread / step)
    while (left_out := _tail_bound(tilted, shapes, nodes * step)) > math.exp(-digits) and nodes < _MOST_NODES:
        nodes = math.ceil(nodes * 1.5)
    times = step * np.arange(1, nodes + 1, dtype=np.float64)
    terms = np.exp(_log_characteristic(tilted, shapes, times)) / (tilt + 1j * times)
    integral = step * (0.5 / tilt + float(terms.real.sum())) + left_out
    return min(1.0, math.exp(log_scale) * integral / math.pi)


def _saddle_point(weights: Floats, shapes: Floats, pole: float) -> float:
    """Roughly the λ that minimises M(−λ)/λ, where the integrand cancels least. Any λ would be valid."""
    low, high = 0.0, pole
    mean, variance = float(weights @ shapes), float(weights**2 @ shapes)
    tilt = min((mean + math.sqrt(mean**2 + 4 * variance)) / (2 * variance), pole / 2)
    for _ in range(100):
        tilted = weights / (1 + tilt * weights)
        slope, curvature = -float(tilted @ shapes) - 1 / tilt, float(tilted**2 @ shapes) + tilt**-2
        if slope**2 < 0.01 * curvature:
            break
        low, high = (tilt, high) if slope < 0 else (low, tilt)
        newton = tilt - slope / curvature
        tilt = newton if low < newton < high else (low + high) / 2
    return tilt


def _tail_bound(tilted: Floats, shapes: Floats, time: float) -> float:
    """Bound ∫ |φ(t)|/t beyond `time`: log |φ| is concave in log t, so it lies under its tangent there."""
    squares = (time * tilted) ** 2
    return math.exp(-0.5 * float(np.log1p(squares) @ shapes)) / float(squares / (1 + squares) @ shapes)


def _log_characteristic(tilted: Floats, shapes: Floats, times: Floats) -> NDArray[np.complex128]:
    """−Σ shapes_i·log(1 + i·t·tilted_i) at each t.

    Small weights enter through their power sums, once for all nodes. Only a few hundred can be large, or
    the integrand would have died out sooner.
    """
    reach = times[-1] * tilted
    small = (np.abs(reach) < _SERIES_RADIUS) & (len(tilted) > 16)
    result = np.empty(len(times), dtype=np.complex128)
    for start in range(0, len(times), _BLOCK):
        angles = np.outer(times[start : start + _BLOCK], tilted[~small])
        modulus, phase = np.log1p(angles**2) @ shapes[~small], np.arctan(angles) @ shapes[~small]
        result[start : start + _BLOCK] = -0.5 * modulus - 1j * phase
    if small.any():
        reach, powers = reach[small], shapes[small]
        coefficients = [0.0]
        for order in range(1, 2 + int(-36 / math.log(max(np.abs(reach).max(), 1e-9)))):
            coefficients.append(float(powers @ reach) / order)
            powers = powers * reach
        result += np.polyval(coefficients[::-1], -1j * times / times[-1])
    return result

"""The share of all inputs that is over budget, from a sample of them."""

from caba._errors import InputError


def share_bound(over: int, count: int, *, delta: float) -> float:
    """The Clopper–Pearson upper bound on a share, wrong with probability at most `delta`.

    It assumes `count` independent inputs, of which `over` were over budget, and a model that was fixed
    before they were seen. If they chose the model from G, divide `delta` by G. With none over budget it
    is 1 − delta^(1/count).

    Raises:
        InputError: `delta` is not between 0 and 1.
    """
    from scipy.special import betainccinv

    if not 0 < delta < 1:
        raise InputError(f"delta is {delta}; give a chance of error between 0 and 1, such as 0.05.")
    return 1.0 if over >= count else float(betainccinv(over + 1, count - over, delta))

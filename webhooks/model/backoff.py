"""How long to wait before the next attempt."""

import random


def backoff(attempts: int, base: float, cap: float) -> float:
    """Seconds to wait after ``attempts`` tries: ``base`` doubling up to ``cap``, less 0 to 25%."""
    return longest_backoff(attempts, base, cap) * random.uniform(0.75, 1.0)


def longest_backoff(attempts: int, base: float, cap: float) -> float:
    doublings = min(max(attempts - 1, 0), 64)
    return min(base * 2.0**doublings, cap)

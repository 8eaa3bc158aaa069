"""Age weights. Age is counted in the rows that the whole stream has taken in since."""

FADED = 30  # half-lives after which a slot weighs under a billionth, and can be evicted


def age_weight(age: float, half_life: float | None, max_age: float | None = None) -> float:
    """exp(−ρ·age) with ρ = ln 2 / half_life, and zero past the maximum age."""
    if max_age is not None and age > max_age:
        return 0.0
    return 1.0 if half_life is None else float(2.0 ** (-age / half_life))

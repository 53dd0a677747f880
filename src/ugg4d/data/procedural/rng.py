"""Scalar random sampling, for which Python's generator is ten times faster than NumPy's."""

import math
import random

type Vector = tuple[float, float, float]


class Rng(random.Random):
    """As in `random.Random`, methods are named after their distributions. A suffix of 3 gives a `Vector`."""

    def bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def symmetric(self, bound: float) -> float:
        return self.uniform(-bound, bound)

    def sign(self) -> int:
        return 1 if self.bernoulli(0.5) else -1

    def angle(self) -> float:
        return self.symmetric(math.pi)

    def symmetric3(self, x: float, y: float, z: float) -> Vector:
        return self.symmetric(x), self.symmetric(y), self.symmetric(z)

    def log_uniform3(self, low: float, high: float) -> Vector:
        return self.log_uniform(low, high), self.log_uniform(low, high), self.log_uniform(low, high)

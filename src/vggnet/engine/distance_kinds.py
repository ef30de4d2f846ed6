"""The distances between two pixels' features that both back ends compute."""

ABSOLUTE, SQUARED, UNIT_SQUARED = range(3)
"""The last first divides each pixel by its length plus UNIT_EPSILON, as LPIPS does."""
UNIT_EPSILON = 1e-10

"""Faults for the real binary, and the checks that judge what it did. `scripts/faults` makes the long runs."""

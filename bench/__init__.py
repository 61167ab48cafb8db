"""Forebay's benchmarks. Run them with scripts/bench."""

"""Throwaway brokers for tests: see scripts/with-brokers."""

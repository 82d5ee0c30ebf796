"""Tests that run real agent clients through acsd against a mock provider. Run `python -m tests.clients`."""

"""Costs, savings, budgets and rate limits. Performs no I/O, and takes the current time as an argument."""

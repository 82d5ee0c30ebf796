"""Formats the results of commands for display."""

"""The click commands, grouped by subject."""

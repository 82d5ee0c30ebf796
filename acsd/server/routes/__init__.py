"""The HTTP route handlers."""

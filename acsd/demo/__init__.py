"""A generated agent session and a simulated provider, which demonstrate acsd without an API key or a network."""

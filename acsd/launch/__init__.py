"""Configures each agent client to send its model calls through acsd."""

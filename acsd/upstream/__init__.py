"""Upstream providers: routing, credentials, connections and per-provider capabilities."""

"""Stored conversation text: albums, replies, search and deletion. Usable without a daemon."""

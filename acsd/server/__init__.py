"""The HTTP interface: access checks, routes and relaying."""

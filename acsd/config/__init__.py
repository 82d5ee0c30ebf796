"""The configuration: its location, schema, loading and reloading."""

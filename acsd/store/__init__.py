"""All SQL. Each query is a plain function of a SQLite connection, which `Database` runs off the event loop."""

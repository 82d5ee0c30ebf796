"""The daemon process: start-up, background jobs, logging and database recovery."""

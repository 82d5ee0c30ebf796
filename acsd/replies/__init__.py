"""Cache keys and semantic matching for the reply cache."""

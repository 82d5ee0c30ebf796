"""One model call, from the reply cache to the ledger. `pipeline` runs the stages in order."""

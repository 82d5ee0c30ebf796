"""When to trim a prompt, what to remove, and the stubs that replace it."""

"""The ops, with the public functions and their argument checks."""

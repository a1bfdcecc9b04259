"""The passes that work on a graph's ops. passes.py gives their order."""

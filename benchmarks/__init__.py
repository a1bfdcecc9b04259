"""Validates and times jkernels beside its peers. See docs/benchmarks.md."""

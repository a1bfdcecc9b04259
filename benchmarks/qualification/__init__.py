"""The check of every kernel family on real hardware, which `benchmarks/qualify` runs."""

"""The search for slow shapes."""

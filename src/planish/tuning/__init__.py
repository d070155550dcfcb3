"""Measuring a graph into shape: combinations, the timer, the timing cache and the choice."""

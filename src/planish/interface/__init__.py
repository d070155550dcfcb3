"""From what callers give to a graph's tensors, and back: checks of a feed, pytrees, batches and `Ragged`.

The record that says how is `ir.interface`, and `runnable.Runnable` is the door to all that follows it.
"""

"""Foreign model formats, each turned into a graph."""

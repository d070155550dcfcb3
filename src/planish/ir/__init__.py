"""The data that the stages hand to each other: dimensions, types, graphs and programs."""

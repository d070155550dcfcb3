"""Compositions of operators that every front end needs, whatever its format calls them."""

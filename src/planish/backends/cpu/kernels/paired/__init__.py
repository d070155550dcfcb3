"""Winograd's inner product (1968), which trades multiplications for additions:

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms belong to one row and to one column, so they cost next to nothing. A processor with as many adders as
multipliers then does a pair and a plain product in the time of two plain ones.

Integers stay exact. Floats round badly unless their terms are of one size, so rows, columns and depths are all scaled
by powers of two. The error is then about that of a plain product with random weights. No row touches another.

Which products are paired depends only on the target and the weights, since it decides the rounding.
"""

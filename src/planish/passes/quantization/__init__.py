"""Products of narrow operands. The other passes assume plain products, so these run after all of them."""

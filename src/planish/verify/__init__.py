"""For `planish verify`: what the right results are, how far off an engine is, and where that begins."""

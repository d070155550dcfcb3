"""What an engine takes and gives, and the checks on a feed."""

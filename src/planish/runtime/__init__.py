"""What the runners of all back ends share."""

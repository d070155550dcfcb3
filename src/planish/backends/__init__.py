"""Code generators, one per kind of device."""

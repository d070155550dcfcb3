"""The folder in which builds keep what they have made. Whatever goes wrong with it costs only time."""

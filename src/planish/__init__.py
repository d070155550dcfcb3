"""An ahead-of-time inference compiler."""

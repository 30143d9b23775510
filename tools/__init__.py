"""Commands around the engine."""

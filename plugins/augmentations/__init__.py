"""Random views of one image."""

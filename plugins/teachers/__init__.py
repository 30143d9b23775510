"""Sources of teachers' outputs."""

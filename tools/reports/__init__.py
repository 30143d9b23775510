"""The parts of tools.report. None imports TensorFlow."""

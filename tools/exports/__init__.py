"""Writing a network as ONNX or LiteRT, in float or int8, and checking the result in its runtime."""

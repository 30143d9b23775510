"""From the graph that PyTorch has traced to a model of stock Keras layers."""

"""Networks from 0-255 pixels to logits."""

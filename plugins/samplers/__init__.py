"""Which training examples make up an epoch."""

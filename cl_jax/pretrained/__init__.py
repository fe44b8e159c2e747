"""Published models: image and text encoders, and causal language models."""

"""Published models: image and text encoders, which are called backbones, and causal language models."""

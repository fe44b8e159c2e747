"""Fine-tuning a pretrained language model: its files, its data, its loop over the trainer, and its folder."""

"""Training and fine-tuning for all model sizes. See docs/training.md."""

"""Adapter training. Start at `pipeline.train`, and see `trainer.Trainer` for the training loop."""

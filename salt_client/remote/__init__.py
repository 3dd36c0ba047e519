"""The served model in NumPy: its downloaded head, its remote tail and the readout of its logits."""

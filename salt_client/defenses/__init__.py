"""Privacy defenses and their accounting. See docs/privacy.md."""

"""The paper's tables and figures, from SALT's own loop and a real server. See docs/paper.md."""

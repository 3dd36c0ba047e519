"""Files, console output and other support code."""

"""Speed and accuracy, measured. docs/benchmarks.md gives the commands and the results."""

"""Every speed and memory figure of the manual. `python -m benchmarks --help` says how to run them."""

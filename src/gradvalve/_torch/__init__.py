"""Private PyTorch API. No other package uses any.

A name is looked up when it is used, after its feature in features.py has been required, so that importing gradvalve
needs none of them. Each has a test in tests/private_api that fails if it moves.
"""

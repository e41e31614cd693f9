"""Every use of a private PyTorch API. Each has a test in tests/private_api that fails if it moves."""

"""A callback for each trainer: `lightning`, `transformers` and `accelerate`. Import the one you use."""

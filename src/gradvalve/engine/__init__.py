"""Runs rules for a place: fusing, sparse and sharded tensors, statistics, tracing and the loss scale.

Start with rule.py. The engine knows no particular rule.
"""

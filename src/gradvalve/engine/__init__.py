"""Runs rules: fusing, sparse and sharded tensors, statistics, tracing and the loss scale.

A *place* is where a rule runs: in a hook, at an optimizer, in a recurrent layer or in `rule(tree)`.
Start with rule.py. The engine knows no particular rule.
"""

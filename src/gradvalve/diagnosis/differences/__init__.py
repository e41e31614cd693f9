"""Runs the user's code again with other numbers, to compare its gradient with finite differences.

For `check_gradients`: objective.py evaluates the loss, slopes.py judges one direction, search.py chooses the
directions, and narrowing.py finds the operation.
For one custom Function: sandbox.py runs it, jacobian.py measures it, and functions.py judges it.
"""

"""The compiled loop of `scan`.

A step and its backward pass are traced to ATen operations (tracing.py, graphs.py). What need not be inside the loop
is moved before it (forward.py) or after it (backward.py), where it runs for all steps at once (batched.py). The rest
is compiled by Inductor and run step by step (loop.py), on a CPU from C++ (tape.py). program.py keeps all that for one
set of shapes, and function.py makes the whole one node of the autograd graph.
"""

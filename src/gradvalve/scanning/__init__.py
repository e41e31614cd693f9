"""`gv.scan`: any recurrence, with rules at every step.

`scan` (api.py) checks its arguments (arguments.py) and runs a loop of ordinary autograd operations (plain.py). With
`compile=True`, and inside torch.compile, Dynamo captures one step as a graph (capture.py), which compiled/ runs.
"""

from gradvalve.scanning.api import scan

__all__ = ["scan"]

"""The monitor, which is imported only when one is asked for.

monitor.py follows the steps, layers.py measures them and logs.py passes the numbers on. calls.py keeps a step's
batches, and incidents.py has replay.py run them again when the step goes wrong.
"""

from gradvalve.monitoring.incidents import Incident
from gradvalve.monitoring.monitor import Monitor

__all__ = ["Incident", "Monitor"]

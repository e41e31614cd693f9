"""What the stand-in lacks, by name. These are the only reasons for which a test is skipped on it.

A test that needs one says `@pytest.mark.needs(name)`, unless the stand-in's own error shows it.
"""

import traceback
from pathlib import Path

import gradvalve
from tests import standin

_PRODUCT = str(Path(gradvalve.__file__).parent)

# Each with a part of the error that shows it, if there is one.
_ALWAYS = {
    "sparse tensors": "'Sparsesim' backend",
    "compressed sparse tensors": "'SparseCsrsim' backend",
    "nested tensors": "'NestedTensorsim' backend",
    "Inductor": "InductorError",
}
_LIKE_MPS = {"float64": "This device does not support float64"}
_LIKE_MPS["a choice of attention kernels"] = None
NAMES = (*_ALWAYS, *_LIKE_MPS)


def lacking():
    if standin.state.mode is None:
        return {}
    return _ALWAYS | (_LIKE_MPS if standin.state.mode == "sim-mps" else {})


def shown_by(error):
    """The lack that this error shows. If gradvalve asked for float64, and not the test, that is a failure."""
    if isinstance(error, AssertionError):  # Its message may quote another error.
        return None
    said = f"{type(error).__name__}: {error}"
    name = next((name for name, text in lacking().items() if text and text in said), None)
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    ours = [file for file in files if file.startswith((_PRODUCT, str(Path(__file__).parents[1])))]
    return None if name == "float64" and ours and ours[-1].startswith(_PRODUCT) else name

import warnings

import pytest


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="gradvalve")
        yield

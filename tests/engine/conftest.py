import pytest


@pytest.fixture
def plain():
    """Plain decoding's answer to each of `cases.CASES`; None on a GPU."""
    from tests.engine.cases import plain_answers

    return plain_answers()

import pytest

pytest.register_assert_rewrite("tests.engine")


@pytest.fixture
def plain():
    """Plain decoding's answer to each of `cases.CASES`; None on a GPU."""
    from tests.engine.cases import plain_answers

    return plain_answers()

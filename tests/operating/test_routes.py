"""When the switch's route exists. `tests/test_server.py` uses it on a real server."""

from argparse import Namespace

import pytest


@pytest.mark.parametrize(
    "flag, variable, served",
    [(None, "", False), ([""], "key", False), (["key"], "", True), (None, "key", True)],
)
def test_the_route_exists_only_where_vllm_asks_for_a_key(flag, variable, served, monkeypatch):
    from fastapi import FastAPI

    from vllm_dflash.routes import PATH, SwitchPlugin

    monkeypatch.setenv("VLLM_API_KEY", variable)
    app = FastAPI()
    app.state.args = Namespace(api_key=flag)
    SwitchPlugin().attach_router(app)
    assert (PATH in app.openapi()["paths"]) == served

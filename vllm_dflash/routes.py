"""The opt-in route that switches speculation off and on. vLLM loads it as an endpoint plugin."""

from argparse import Namespace
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, StrictBool
from vllm import envs
from vllm.logger import init_logger

from vllm_dflash.switch import speculation_async

logger = init_logger(f"vllm.{__name__}")

PATH = "/v1/speculation"  # the API key guards what is under /v1, and not the development routes


class Change(BaseModel):
    model_config = ConfigDict(extra="forbid")
    enabled: StrictBool


class State(BaseModel):
    enabled: bool  # in any engine
    engines: list[bool]


class SwitchPlugin:
    name = "dflash_switch"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        # vLLM's own rule: the flag hides the variable, and an empty key is no key.
        if not any(app.state.args.api_key or [envs.VLLM_API_KEY]):
            logger.warning("%s is not served: it needs --api-key or VLLM_API_KEY.", PATH)
            return
        app.add_api_route(PATH, show, methods=["GET"])
        app.add_api_route(PATH, change, methods=["POST"])

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        state.dflash_engine = engine_client


async def show(request: Request) -> State:
    """Say whether speculation is on."""
    return await _ask(request, None)


async def change(body: Change, request: Request) -> State:
    """Switch speculation off or on, in every engine of this server."""
    return await _ask(request, body.enabled)


async def _ask(request: Request, enabled: bool | None) -> State:
    try:
        engines = await speculation_async(request.app.state.dflash_engine, enabled)
    except ValueError as error:
        raise HTTPException(409, str(error)) from None
    return State(enabled=any(engines), engines=engines)

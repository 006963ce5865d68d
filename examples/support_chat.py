"""The back end of a support chat. A refund waits for someone on the staff, who can change its amount.

python examples/support_chat.py openai:gpt-5.2

It needs the server extra. Its customers, tokens and orders are stand-ins for your own.
"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from pydantic import PositiveInt, StringConstraints
from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.models import Model

from agent_utilities import (
    ConfigurationError,
    ExecutionBudget,
    ListedRun,
    Setup,
    Turn,
    current_run,
    finish_background_runs,
    list_runs,
    load_conversation,
    load_run,
    resume_graph,
)
from agent_utilities.service import chat_response, rejoin_chat

EACH_TURN = ExecutionBudget(max_cost_usd=0.25, max_duration_seconds=60, max_tool_calls=6, max_side_effects=1)
CUSTOMERS, STAFF = {"Bearer token-1": "customer-1", "Bearer token-2": "customer-2"}, {"Bearer token-9": "desk-9"}


@dataclass
class Order:
    item: str
    paid_usd: int
    refunded_usd: int = 0


Orders = dict[int, Order]


def build_agent(model: Model | str) -> Agent[Orders, str]:
    agent = Agent(model, name="support", deps_type=Orders, instructions="Help the customer with their orders, briefly.")

    @agent.tool(metadata={"effect": "read"})
    def list_orders(ctx: RunContext[Orders]) -> Orders:
        """The customer's orders, by number."""
        return ctx.deps

    @agent.tool_plain(metadata={"effect": "read"})
    async def ask_how_to_refund() -> str:
        """Ask the customer how they want their money back."""
        return await current_run().ask("How would you like the refund?", Literal["card", "voucher"])

    # This runs before anyone is asked, and again on an amount that they edit.
    def can_be_refunded(ctx: RunContext[Orders], number: int, usd: int, to: str) -> None:
        if not (order := ctx.deps.get(number)) or usd > order.paid_usd - order.refunded_usd:
            raise ModelRetry(f"The customer has no order {number} with ${usd} left to refund.")

    @agent.tool(requires_approval=True, args_validator=can_be_refunded, metadata={"effect": "write"})
    def refund(ctx: RunContext[Orders], number: int, usd: PositiveInt, to: Literal["card", "voucher"]) -> str:
        """Refund all or part of an order."""
        ctx.deps[number].refunded_usd += usd
        return f"Refunded ${usd} to a {to}."

    return agent


def signed_in(people: dict[str, str]) -> Any:
    def name(authorization: Annotated[str, Header()] = "") -> str:
        if authorization not in people:
            raise HTTPException(401, "Sign in first.")
        return people[authorization]

    return Depends(name)


Customer, Reviewer = Annotated[str, signed_in(CUSTOMERS)], Annotated[str, signed_in(STAFF)]
ChatId = Annotated[str, StringConstraints(pattern=r"^[!-~]{1,200}$")]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    await finish_background_runs()


def build_app(model: Model | str, store: Path, orders: dict[str, Orders]) -> FastAPI:
    app, agent = FastAPI(lifespan=lifespan), build_agent(model)
    setup = Setup(agent, budget=EACH_TURN)

    @app.post("/chat")
    async def chat(request: Request, customer: Customer) -> Response:
        labels = {"customer": customer}
        return await chat_response(
            request, setup, store=store, protocol="vercel", user=customer, deps=orders[customer], labels=labels
        )

    @app.get("/chat/{chat_id}/stream")
    async def rejoin(chat_id: str, customer: Customer) -> Response:
        return await rejoin_chat(chat_id, setup, store=store, user=customer)

    @app.get("/chat/{chat_id}")
    async def history(chat_id: ChatId, customer: Customer) -> list[Turn]:
        return await load_conversation(agent, f"{customer}:{chat_id}", store=store)

    @app.get("/inbox")
    async def inbox(reviewer: Reviewer) -> list[ListedRun]:
        return await list_runs(store=store, graph="support", outcome="needs_review")

    @app.post("/inbox/{run_id}")
    async def decide(run_id: str, decisions: Annotated[dict[str, Any], Body()], reviewer: Reviewer) -> str:
        try:
            # The refund runs with these deps, so they are those of the run's customer, whoever is signed in.
            deps = orders[(await load_run(run_id, store=store)).metadata.labels["customer"]]
            result = await resume_graph(
                agent, run_id, store=store, budget=EACH_TURN, deps=deps, decisions=decisions, decided_by=reviewer
            )
        except ConfigurationError as error:
            raise HTTPException(422, str(error)) from None
        return result.error or result.results.output

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--store", type=Path, default="support.db")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    orders = {"customer-1": {17: Order("kettle", 60)}, "customer-2": {18: Order("lamp", 45)}}
    uvicorn.run(build_app(args.model, args.store, orders), port=args.port)

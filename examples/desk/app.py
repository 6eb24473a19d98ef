"""The desk: checkrein's server, a route for the customer's orders, and the customer's page."""

import os
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles

from checkrein import Action, Agent
from checkrein.alerts import Alerts
from checkrein.server import create_app
from examples.desk.agent import shop_of
from examples.desk.signin import directory, signed_in

PORT = int(os.getenv("DESK_PORT", "8000"))


def facts(action: Action) -> dict[str, str]:
    """What a supervisor sees of the order. It comes from the shop, and not from the model."""
    shop = shop_of(action.principal)
    order = shop.orders(action.principal.id)[action.args["order"]]
    item, price = ("商品", "金额") if shop.language == "zh" else ("Item", "Price")
    return {item: order["item"], price: order["price"]}


def orders(request: Request) -> dict[str, dict[str, str]]:
    if not (user := signed_in(request)) or not user.tenant:
        raise HTTPException(401)
    return shop_of(user).orders(user.id)


def create_desk(agent: Agent[Any]) -> FastAPI:
    urls = os.getenv("DESK_ALERTS", "").split()
    alerts = Alerts(urls, console=f"http://127.0.0.1:{PORT}/") if urls else None
    server = create_app(
        agent, authenticate=signed_in, deps_for=shop_of, facts=facts, alerts=alerts, every=1
    )
    app = FastAPI(lifespan=server.router.lifespan_context, openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.add_api_route("/directory", directory)
    app.add_api_route("/as/{name}/orders", orders)
    app.mount("/as/{name}", server)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("pages"), html=True))
    return app

"""A STAND-IN for sign-in. It believes the name in the address, and checks no password.

That lets each tab be another person. Read your own session in `signed_in` before anyone else can
reach the server.
"""

from typing import Any

from fastapi import Request

from checkrein import Principal
from examples.desk.shops import SAMPLE, SHOPS

PEOPLE: dict[str, dict[str, Any]] = SAMPLE["people"]


def directory() -> dict[str, Any]:
    """Whom the first page offers to sign in as."""
    return {"shops": SHOPS, "people": PEOPLE}


def signed_in(request: Request) -> Principal | None:
    person = PEOPLE.get(name := request.path_params["name"])
    return Principal(name, tenant=person.get("shop"), roles=person["roles"]) if person else None

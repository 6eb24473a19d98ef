"""A STAND-IN for sign-in. It believes whatever name the browser sends, and checks no password.

Put your own authentication in `signed_in` before anyone else can reach the server.
"""

from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException

from checkrein import Principal
from examples.desk.shops import SAMPLE, SHOPS

PEOPLE: dict[str, dict[str, str]] = SAMPLE["people"]


def directory() -> dict[str, Any]:
    """Whom the first page offers to sign in as."""
    return {"shops": SHOPS, "people": PEOPLE}


def signed_in(x_stand_in_user: Annotated[str, Header()] = "") -> Principal:
    if not (person := PEOPLE.get(x_stand_in_user)):
        raise HTTPException(401, "Sign in first.")
    return Principal(x_stand_in_user, tenant=person["shop"], roles=[person["role"]])


User = Annotated[Principal, Depends(signed_in)]


def supervisor(user: User) -> Principal:
    if "supervisor" not in user.roles:
        raise HTTPException(403, "The inbox is for supervisors.")
    return user


Supervisor = Annotated[Principal, Depends(supervisor)]

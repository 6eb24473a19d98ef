"""Who a task runs for."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from checkrein.errors import UsageError

ERASED = "(erased)"  # stands in place of a name


@dataclass(frozen=True)
class Principal:
    """A user whom your application has authenticated. The model can never set it.

    A thread belongs to the `id` and `tenant` that started it. `roles` may change meanwhile.
    """

    id: str
    tenant: str | None = None
    roles: Collection[str] = frozenset()

    def __post_init__(self) -> None:
        if not isinstance(self.id, str):
            raise UsageError(f"A principal's id is a string, not {self.id!r}.")
        if not isinstance(self.roles, Iterable) or isinstance(self.tenant, list | set | dict):
            raise UsageError("Write Principal(id, tenant, roles), with a list of names as roles.")
        if not isinstance(self.tenant, str | int | None):  # it would come back as another value
            raise UsageError(f"A principal's tenant is a string. Pass str({self.tenant!r}).")
        object.__setattr__(self, "roles", as_names(self.roles))
        if strange := [role for role in self.roles if not isinstance(role, str)]:
            raise UsageError(f"A principal's roles are strings, not {strange[0]!r}.")

    @property
    def key(self) -> str:
        """What owns a thread. Roles are left out, since they change while a thread lives."""
        return json.dumps([self.tenant, self.id], ensure_ascii=False, default=str)

    @property
    def columns(self) -> tuple[str, str, str]:
        """As a task's row holds it: owner, tenant and roles."""
        return self.key, tenant_key(self.tenant), json.dumps(sorted(self.roles), default=str)

    @classmethod
    def of(cls, key: str, roles: Collection[str] = ()) -> "Principal":
        tenant, name = json.loads(key)
        return cls(name, tenant, roles)

    @classmethod
    def stored(cls, owner: str | None, roles: str) -> "Principal":
        return cls.of(owner, json.loads(roles)) if owner else ANONYMOUS


def name_in(key: str) -> str:
    """Return the id in a principal's key, or `ERASED` for what stands in for an erased one's."""
    return Principal.of(key).id if key.startswith("[") else ERASED


def tenant_key(tenant: object) -> str:
    return json.dumps(tenant, ensure_ascii=False, default=str)


def as_names(names: Collection[str]) -> frozenset[str]:
    """A lone string is one name, not a set of letters."""
    return frozenset([names] if isinstance(names, str) else names)


ANONYMOUS = Principal("")

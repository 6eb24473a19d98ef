"""Schemathesis sends each route what its schema allows, and what it does not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from checkrein import Principal
from checkrein.testing import call

pytestmark = pytest.mark.real
EXAMPLES = 12  # for each route. Raise it for a longer search


@pytest.mark.filterwarnings("ignore")
def test_no_request_gets_a_server_error(site, address, monkeypatch):
    site = site(lambda _: call("note", text="a"), storage=address).listen()
    monkeypatch.setitem(site.people, "all", Principal("all", roles=["operator", "finance"]))
    monkeypatch.setitem(site.people, "asker", Principal("asker"))
    actions = [site.calls("refund", "asker", order=str(n), amount=1) for n in range(3)]
    actions += [site.calls("wire", "asker", account=1), site.says(who="all")["actions"][0]["id"]]
    known = {"action_id": actions, "thread_id": ["t"]}
    schema = schemathesis.openapi.from_url(f"{site.url}/openapi.json")
    operations = [each.ok() for each in schema.get_all_operations()]
    statuses = set()
    for operation in sorted(
        operations, key=lambda each: each.path in ("/halts", "/people/erasure")
    ):
        modes = st.one_of(
            operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode
        )

        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            derandomize=True,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(modes, st.integers(0, 7))
        def check(case, pick):
            for name in known.keys() & (case.path_parameters or {}) if pick < 6 else ():
                case.path_parameters[name] = known[name][pick % len(known[name])]
            (case.query or {}).pop("follow", None)  # such a stream does not end
            checks = [not_a_server_error, response_schema_conformance]
            statuses.add(
                case.call_and_validate(headers={"x-user": "all"}, checks=checks).status_code
            )

        check()
    assert len(operations) > 25 and {200, 202, 400, 404, 422} <= statuses

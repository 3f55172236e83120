"""The planning that stack ids need."""

from __future__ import annotations

from bpfload.planner import stack_owners
from bpfload.planner.plan import Plan
from bpfload.query.task import this_caller


def with_owners(plan: Plan) -> Plan:
    return stack_owners.extend(plan, this_caller().namespace)

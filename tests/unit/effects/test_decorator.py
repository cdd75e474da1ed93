"""Declaring an effect, and calling it outside Perdure."""

import pytest
from langchain_core.tools import tool

import perdure
from tests.support.bank import Bank
from tests.support.graphs import node


async def test_outside_perdure_an_effect_calls_through_unless_it_needs_approval():
    bank, guarded = Bank(), Bank(approval=True)
    assert node(lambda _: {"log": [bank.pay("a")]}).compile().invoke({}) == {"log": ["paid a #1"]}
    assert await bank.apay("a") == "paid a #2"
    assert len(set(bank.keys)) == 2
    with pytest.raises(perdure.Refused, match="only under Perdure"):
        guarded.pay("a")
    assert guarded.paid == []


@pytest.mark.parametrize(
    "declare",
    [
        lambda: perdure.effect(tool("t", description="A tool.")(lambda: 1)),
        lambda: perdure.effect(settle=-1)(lambda: 1),
        lambda: perdure.effect(lookup="find")(lambda: 1),
        lambda: perdure.effect(ignore=["nosuch"])(lambda: 1),
        lambda: perdure.effect(key="{nosuch}")(lambda: 1)(),
        lambda: perdure.Approval(approvers=3, among=["ada", "bo"]),
    ],
)
def test_a_bad_declaration_is_refused(declare):
    with pytest.raises(perdure.Refused):
        declare()


def test_a_compensation_that_cannot_take_the_receipt_is_refused_when_it_is_declared():
    with pytest.raises(perdure.Refused, match="takes the receipt"):
        Bank(compensate=lambda: None)

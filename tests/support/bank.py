"""An in-process service that does not deduplicate, with sync and async effects on it."""

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode

import perdure
from tests.graphs.reference import ScriptedModel
from tests.support.graphs import in_turn


class Bank:
    def __init__(self, *errors, **options):
        """Its first calls raise `errors` and do nothing."""
        self.errors, self.paid, self.amounts, self.keys, self.receipts = list(errors), [], [], [], {}
        effect = perdure.effect(**{"lookup": self.find, "name": "pay", **options})

        def pay(who: str, cents: int = 100):
            return self.act(who, cents)

        async def apay(who: str, cents: int = 100):
            return self.act(who, cents)

        self.pay, self.apay = effect(pay), effect(apay)

    def act(self, who, cents=100):
        self.keys.append(key := perdure.idempotency_key())
        if self.errors:
            raise self.errors.pop(0)
        self.paid.append(who)
        self.amounts.append(cents)
        self.receipts[key] = f"paid {who} #{len(self.paid)}"
        return self.receipts[key]

    def find(self, key):
        return perdure.Done(self.receipts[key]) if key in self.receipts else perdure.Absent()


def paying_agent(pay, *names, **options):
    calls = [{"name": "pay", "args": {"who": who}, "id": f"call-{n}"} for n, who in enumerate(names)]
    return create_agent(ScriptedModel(calls=calls), [tool("pay", description="Pay.")(pay)], **options)


def tools_in_one_task(pay, *names, **options):
    calls = [{"name": "pay", "args": {"who": who}, "id": f"call-{n}"} for n, who in enumerate(names)]
    tools = ToolNode([tool("pay", description="Pay.")(pay)], **options)
    model = ("model", lambda _: {"messages": [AIMessage("", tool_calls=calls)]})
    return in_turn(model, ("tools", tools), schema=MessagesState)

"""Showing the thread's state in its search attributes.

Setting one that is not registered would wedge the workflow. So none is set unless the workflow run began
with them, or a worker has said that they are registered.
"""

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.core.messages import GRAPH_ATTRIBUTE, STATE_ATTRIBUTE, Outcome
from perdure.core.types.status import State
from perdure.workflows.calls import is_up_to_date

_GRAPH, _STATE = map(SearchAttributeKey.for_keyword, (GRAPH_ATTRIBUTE, STATE_ATTRIBUTE))


class SearchAttributes:
    def __init__(self, graph: str) -> None:
        self._graph, self._shown = graph, workflow.info().typed_search_attributes.get(_STATE)
        self._is_on = self._shown is not None

    def note(self, outcome: Outcome) -> None:
        self._is_on |= outcome.is_indexed

    def show(self, state: State) -> None:
        if self._is_on and state != self._shown and is_up_to_date():
            self._shown = state.value
            workflow.upsert_search_attributes([_GRAPH.value_set(self._graph), _STATE.value_set(state.value)])

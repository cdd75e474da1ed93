"""Walking the state machine. `python -m tests.support.lifecycle` prints the docs' diagram."""

import functools

from perdure.core.lifecycle import Blocker, Lifecycle, Refusal, Trigger, transition
from perdure.core.types.status import State

# A worker reports these, so they only happen to a thread that is running.
FROM_A_WORKER = {Trigger.AWAITS_ANSWER, Trigger.AWAITS_RESUME, Trigger.AWAITS_OPERATOR, Trigger.TASKS_STOPPED}
FROM_A_WORKER |= {Trigger.COMPLETED, Trigger.FAILED, Trigger.CANCELLED}


def after(life, *triggers):
    """None if one is refused."""
    for trigger in triggers:
        result = transition(life, trigger, Blocker("why", "v") if trigger is Trigger.BLOCKED else "why")
        if isinstance(result, Refusal):
            return None
        life = result.lifecycle
    return life


@functools.cache
def reachable():
    found, todo = {Lifecycle()}, [Lifecycle()]
    for life in todo:
        for now in {after(life, trigger) for trigger in Trigger} - {None} - found:
            found.add(now)
            todo.append(now)
    return found


def diagram():
    """It leaves out compensation, which ends in the state that it began from, and a lost workflow."""
    edges = {}
    for trigger in (each for each in Trigger if each not in (Trigger.COMPENSATE, Trigger.WORKFLOW_LOST)):
        for life in reachable():
            can_happen = not life.compensating and (
                trigger not in FROM_A_WORKER or life.state is State.RUNNING
            )
            if can_happen and (now := after(life, trigger)) and now.state is not life.state:
                edges.setdefault((life.state, now.state), {})[trigger.value] = None
    lines = [f"    {a} --> {b}: {' / '.join(edges[a, b])}" for a in State for b in State if (a, b) in edges]
    return "\n".join(["stateDiagram-v2", "    [*] --> running: start", *lines])


if __name__ == "__main__":
    print(diagram())

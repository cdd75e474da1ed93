"""Budgets and timers that make no sense are refused."""

import pytest

import perdure
from perdure import Budget, Timers


@pytest.mark.parametrize(
    "limits", [{"steps": -1}, {"tokens": 1.5}, {"cost": float("nan")}, {"effects": True}]
)
def test_a_bad_budget_is_refused(limits):
    with pytest.raises(perdure.Refused, match="0 or more"):
        Budget(**limits)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"remind": "soon"}, "cannot be 'soon'"),
        ({"expire_after": -1}, "cannot be -1"),
        ({"expire_after": float("nan")}, "cannot be nan"),
        ({"remind_every": 0}, "a second or more"),
        ({"escalate_after": "1h"}, "go together"),
        ({"expire_after": "1h", "default": 1}, "needs on_expiry"),
    ],
)
def test_bad_timers_are_refused(given, problem):
    with pytest.raises(perdure.Refused, match=problem):
        Timers(**given)

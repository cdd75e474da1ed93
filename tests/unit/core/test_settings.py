"""Settings that make no sense are refused."""

import pytest

import perdure
from perdure.core.settings import load_settings


def test_a_webhook_without_a_secret_is_refused():
    with pytest.raises(perdure.Refused, match="PERDURE_WEBHOOK_SECRET"):
        load_settings(webhook_url="http://127.0.0.1/")

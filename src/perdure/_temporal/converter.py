"""Payloads are plain JSON, so that Temporal's own CLI and UI can read and write them."""

import json
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    BinaryNullPayloadConverter,
    BinaryPlainPayloadConverter,
    CompositePayloadConverter,
    DataConverter,
    EncodingPayloadConverter,
)

from perdure._messages import Message


class _Json(EncodingPayloadConverter):
    @property
    def encoding(self) -> str:
        return "json/plain"

    def to_payload(self, value: Any) -> Payload:
        text = (
            value.model_dump_json(exclude_defaults=True) if isinstance(value, Message) else json.dumps(value)
        )
        return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        if isinstance(type_hint, type) and issubclass(type_hint, Message):
            return type_hint.model_validate_json(payload.data)
        try:
            return json.loads(payload.data)
        except (ValueError, RecursionError):
            return payload.data  # raising would drop a signal, or wedge a start, without a word


class _Payloads(CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(BinaryNullPayloadConverter(), BinaryPlainPayloadConverter(), _Json())


CONVERTER = DataConverter(payload_converter_class=_Payloads)

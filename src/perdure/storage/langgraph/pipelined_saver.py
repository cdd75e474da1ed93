"""LangGraph's PostgreSQL saver, with the three calls of every step going through a `Pipeline`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from perdure.storage.database import Row
from perdure.storage.pipeline import Pipeline, Statement


class PipelinedSaver(PostgresSaver):
    def __init__(self, connection: Any, pipeline: Pipeline, serde: SerializerProtocol) -> None:
        super().__init__(connection, serde=serde)
        self._pipeline, self._is_piping = pipeline, False

    def get_tuple(self, *arguments: Any, **options: Any) -> Any:
        with self._piping():
            return super().get_tuple(*arguments, **options)

    def put(self, *arguments: Any, **options: Any) -> Any:
        with self._piping():
            return super().put(*arguments, **options)

    def put_writes(self, *arguments: Any, **options: Any) -> Any:
        with self._piping():
            return super().put_writes(*arguments, **options)

    @contextmanager
    def _piping(self) -> Iterator[None]:
        self._is_piping = True
        try:
            yield
        finally:
            self._is_piping = False

    def _cursor(self, *, pipeline: bool = False) -> AbstractContextManager[Any]:  # type: ignore[override]
        if self._is_piping:
            return nullcontext(_Cursor(self._pipeline))
        self._pipeline.flush()
        return super()._cursor(pipeline=pipeline)


class _Cursor:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def execute(self, sql: str, parameters: Sequence[Any]) -> None:
        self._latest = Statement(sql, parameters)
        self._pipeline.unsent.append(self._latest)

    def executemany(self, sql: str, each: Iterable[Sequence[Any]]) -> None:
        for parameters in each:
            self.execute(sql, parameters)

    def fetchone(self) -> Row | None:
        return next(iter(self._pipeline.rows_of(self._latest)), None)

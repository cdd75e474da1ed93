"""The one module that uses LangGraph's private names. `tests/test_internals.py` pins what it relies on.

`Loop` is LangGraph's own Pregel loop, opened at a thread's latest checkpoint and worked by hand: list the
due tasks, run some of them, close the step. Subgraphs run inside their task, on LangGraph's loop too.

Importing this module hooks the making of loops and scratchpads, and the running of tasks. Outside a
Perdure task the hooks hand straight over to LangGraph.
"""

import asyncio
import concurrent.futures
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph._internal import _constants as keys
from langgraph._internal._config import ensure_config, get_async_callback_manager_for_config
from langgraph._internal._runnable import RunnableSeq
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, UntrackedValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.constants import START, TAG_HIDDEN
from langgraph.errors import GraphInterrupt, GraphRecursionError, is_invalid_resume
from langgraph.pregel import Pregel, _algo, _runner, main
from langgraph.pregel._io import read_channels
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop, SyncPregelLoop
from langgraph.pregel._runner import PregelRunner
from langgraph.pregel._task_status import CONTROL_WRITES, TaskStatus, read_task_statuses
from langgraph.pregel._utils import is_xxh3_128_hexdigest
from langgraph.runtime import DEFAULT_RUNTIME, RunControl, Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Command, Interrupt, PregelTask, _interrupt_id

from perdure._messages import APPROVAL_PREFIX, BLOCK_PREFIX, PAUSE_PREFIX, is_perdures_own
from perdure.effects.scope import Attempt, Scope, digest, drain, here
from perdure.graphs.protecting import ProtectedNode
from perdure.graphs.scoping import Effects, Halted, Place, Scoped
from perdure.storage.checkpoints import Checkpoints

Writes = Sequence[tuple[str, Any]]

# Kept in checkpoint metadata, so that they are committed with the checkpoint they describe.
_LAST_STEP = "perdure_last_step"
_BREAK_AFTER = "perdure_break_after"
_CALLER = "perdure_caller"
_FIRST_STEP = "perdure_first_step"

_CALL_SITE = "__perdure_call_site"
"""In a loop's configurable, which its tasks inherit."""

_TRIGGER = "branch:to:"

_CONTINUING = "continuing"
"""In place of True as the resuming flag: this subgraph was cut short, but nobody resumed the thread."""


@dataclass(frozen=True)
class Pause:
    id: str
    where: str


@dataclass
class TaskReport:
    """What happened in one top-level task, at any depth."""

    answered: Collection[str]
    effects: Effects
    error: Exception | None = None
    interrupts: Sequence[Interrupt] = ()
    pauses: list[Pause] = field(default_factory=list)
    governed: list[BaseException] = field(default_factory=list)
    """Errors that a RetryPolicy, an error handler or a timeout of the user's has already ruled on."""
    turned_down: dict[str, BaseException] = field(default_factory=dict)
    """Answers that failed their response_schema, by interrupt id."""
    called: dict[str, Place] = field(default_factory=dict)
    """Where each @task was called from, by its id."""
    unanswerable: bool = False
    """It asked from inside a graph without checkpoints, where ids differ on every run."""


_report: ContextVar[TaskReport] = ContextVar("perdure_task_report")


@dataclass(frozen=True)
class _CallSite:
    """Where a graph was invoked. Its tasks' places are counted from here, not from LangGraph's ids,
    which change when a RetryPolicy or a graph without checkpoints runs it again."""

    scope: Scope | None
    number: int
    first_step: int
    volatile: Collection[str]
    """Fields whose values differ from one run of a task to the next."""


class _Answers(dict[str, Any]):
    """A resume map in which an answer fits only the very question that it names."""


class _Watched(PregelLoop):
    """What changes in every loop that runs under Perdure."""

    def put_writes(self, task_id: str, writes: Writes, *, cached: bool = False) -> None:
        channels = dict(writes)
        if keys.ERROR in channels:
            self._note_error(task_id, channels[keys.ERROR])
            if keys.ERROR_SOURCE_NODE not in channels:
                # If a node's router raises, the node's output is already here. Saved, it would make
                # the task look finished, and a retry would end the thread without routing.
                writes = [write for write in writes if write[0] in CONTROL_WRITES]
        super().put_writes(task_id, writes, cached=cached)

    def accept_push(self, task: Any, write_idx: int, call: Any = None) -> Any:
        note = _note_call(task, call)
        return note(super().accept_push(task, write_idx, call))

    def mark_call_site(self, scope: Scope | None, first_step: int) -> None:
        volatile = {*self.managed, *(name for name, c in self.specs.items() if isinstance(c, UntrackedValue))}
        number = scope.next_number("graph") if scope else 0
        self.config[keys.CONF][_CALL_SITE] = _CallSite(scope, number, first_step, volatile)

    def _note_error(self, task_id: str, error: BaseException) -> None:
        report, task = _report.get(None), self.tasks.get(task_id)
        if report is None or task is None:
            return
        if task.retry_policy or getattr(self.nodes.get(task.name), "is_error_handler", False):
            report.governed.append(error)
        if is_invalid_resume(error) and error not in report.turned_down.values():
            conf = task.config[keys.CONF]
            latest = len(conf[keys.CONFIG_KEY_SCRATCHPAD].resume) - 1
            report.turned_down[_interrupt_id(conf[keys.CONFIG_KEY_CHECKPOINT_NS], latest)] = error

    def _put_checkpoint(self, metadata: Any) -> None:
        if metadata is not self.checkpoint_metadata:
            ran = [task.name for task in self.tasks.values()] if metadata["source"] == "loop" else []
            if after := self.at_breakpoint(ran, self.interrupt_after):
                metadata[_BREAK_AFTER] = ", ".join(after)
            metadata.update(self._labels())
        _outrun_clock(self.checkpoint["id"])
        super()._put_checkpoint(metadata)

    def _labels(self) -> dict[str, Any]:
        raise NotImplementedError

    def at_breakpoint(self, names: Collection[str], breakpoints: Collection[str]) -> list[str]:
        if breakpoints == "*":
            return sorted(
                {n for n in names if n in self.nodes and TAG_HIDDEN not in (self.nodes[n].tags or ())}
            )
        return sorted(set(names).intersection(breakpoints))

    def pause_here(self, due: Collection[str], answered: Collection[str]) -> Pause | None:
        """The static breakpoint that holds this checkpoint, unless a person has lifted it."""
        pause_id = PAUSE_PREFIX + self.checkpoint["id"]
        if pause_id in answered:
            return None
        if after := self.checkpoint_metadata.get(_BREAK_AFTER):
            return Pause(pause_id, f"after {after}")
        before = self.at_breakpoint(due, self.interrupt_before)
        return Pause(pause_id, f"before {', '.join(before)}") if before else None


class _WatchedAsync(_Watched, AsyncPregelLoop):
    async def aaccept_push(self, task: Any, write_idx: int, call: Any = None) -> Any:
        note = _note_call(task, call)
        return note(await super().aaccept_push(task, write_idx, call))


def _note_call(task: Any, call: Any) -> Callable[[Any], Any]:
    """Number a @task's call now, in the caller's order, and file its place once it has an id."""
    report = _report.get()
    caller, name = report.effects.latest[task.id], getattr(call.func, "__name__", "")
    place = Place(
        digest(caller.place, name, caller.next_number(f"task {name}")), caller, is_awaited_by_user=True
    )

    def note(pushed: Any) -> Any:
        if pushed:
            report.called[pushed.id] = place
        return pushed

    return note


class _Nested(_Watched):
    """A subgraph's loop. After a crash it goes on where it was, but never past a breakpoint."""

    @property
    def _is_ours(self) -> bool:
        return self.is_nested and isinstance(self.checkpointer, Checkpoints)

    def _labels(self) -> dict[str, Any]:
        conf = self.config[keys.CONF]
        return {_CALLER: conf[keys.CONFIG_KEY_TASK_ID], _FIRST_STEP: conf[_CALL_SITE].first_step}

    def _put_checkpoint(self, metadata: Any) -> None:
        if self._is_ours:
            super()._put_checkpoint(metadata)
        else:
            PregelLoop._put_checkpoint(self, metadata)

    def put_writes(self, task_id: str, writes: Writes, *, cached: bool = False) -> None:
        if self.is_nested and not self.checkpointer and writes and writes[0][0] == keys.INTERRUPT:
            _report.get().unanswerable = True
        super().put_writes(task_id, writes, cached=cached)

    def _first(
        self, *, input_keys: str | Sequence[str], updated_channels: set[str] | None
    ) -> set[str] | None:
        conf = self.config[keys.CONF]
        # With checkpointer=True the latest checkpoint may be from an earlier call. Then the new input
        # applies. If this very task wrote it, the input is already in.
        cut_short = self._is_ours and self.checkpoint_metadata.get(_CALLER) == conf[keys.CONFIG_KEY_TASK_ID]
        if self._is_ours and conf.get(keys.CONFIG_KEY_RESUMING, True) is not True:
            conf[keys.CONFIG_KEY_RESUMING] = _CONTINUING if cut_short else False
        first_step = self.checkpoint_metadata.get(_FIRST_STEP) if cut_short else self.step
        self.mark_call_site(here().scope, cast(int, first_step))
        return super()._first(input_keys=input_keys, updated_channels=updated_channels)

    def tick(self) -> bool:
        if not self._is_ours:
            return super().tick()
        try:
            more = super().tick()
        except GraphInterrupt:
            self._stop_at_breakpoint()
            raise
        self._stop_at_breakpoint()
        return more

    def after_tick(self) -> None:
        try:
            super().after_tick()
        except GraphInterrupt:
            if self._is_ours:
                self._stop_at_breakpoint()
            raise

    def _suppress_interrupt(self, exc_type: Any, exc_value: Any, traceback: Any) -> bool | None:
        suppress_it = super()._suppress_interrupt(exc_type, exc_value, traceback)
        if isinstance(exc_value, Halted):
            raise exc_value.halt  # on its way back into a user's code, which must not catch it
        return suppress_it

    def _stop_at_breakpoint(self) -> None:
        report = _report.get()
        if pause := self.pause_here([task.name for task in self.tasks.values()], report.answered):
            report.pauses.append(pause)
            raise GraphInterrupt


# Under sync durability LangGraph waits for a save after each step, even in a graph that was compiled
# with checkpointer=False and made none. These give it a finished one to wait for.


class _NestedAsync(_Nested, _WatchedAsync):
    def after_tick(self) -> None:
        if not self.checkpointer:
            self._put_checkpoint_fut = cast(Any, asyncio.get_running_loop().create_future())
            self._put_checkpoint_fut.set_result(None)
        super().after_tick()


class _NestedSync(_Nested, SyncPregelLoop):
    def after_tick(self) -> None:
        if not self.checkpointer:
            self._put_checkpoint_fut = concurrent.futures.Future()
            self._put_checkpoint_fut.set_result(None)
        super().after_tick()


class _Root(_WatchedAsync):
    on_writes: Callable[[str, Writes], None]

    def _labels(self) -> dict[str, Any]:
        return {_LAST_STEP: self.stop}

    def put_writes(self, task_id: str, writes: Writes, *, cached: bool = False) -> None:
        super().put_writes(task_id, writes, cached=cached)
        self.on_writes(task_id, writes)


@dataclass(frozen=True)
class Entry:
    """All that is needed to open a thread's loop."""

    graph: Pregel[Any, Any, Any, Any]
    attempt: Attempt
    checkpoints: Checkpoints
    store: BaseStore
    config: RunnableConfig
    context: Any
    saved: CheckpointTuple | None
    input: Any
    """Used only while there is no checkpoint."""
    answers: Mapping[str, Any]
    """The accepted answers to questions asked at this checkpoint."""
    afresh: bool
    """Plain LangGraph would be in a new `invoke` here, so the recursion limit starts again."""
    write_custom: Callable[[Any], None]


@asynccontextmanager
async def open_loop(entry: Entry) -> AsyncIterator["Loop"]:
    """Set up what `Pregel.astream` does. Leaving waits for every write to be committed."""
    graph = entry.graph
    config = ensure_config(graph.config, entry.config)
    conf = config[keys.CONF]
    callbacks = get_async_callback_manager_for_config(config)
    callbacks.add_metadata({"ls_integration": "langgraph"})
    resume = _Answers({id: value for id, value in entry.answers.items() if not is_perdures_own(id)})
    input = entry.input if entry.saved is None else Command(resume=resume) if resume else None
    run = await callbacks.on_chain_start(None, input, name=config.get("run_name", graph.get_name()))
    conf[keys.CONFIG_KEY_DURABILITY] = "sync"
    conf[keys.CONFIG_KEY_STRICT_RESUME] = False
    conf[keys.CONFIG_KEY_RUNTIME] = Runtime(
        context=coerce_context(graph, entry.context),
        store=entry.store,
        stream_writer=entry.write_custom,
        server_info=main._build_server_info(config, DEFAULT_RUNTIME),
        control=RunControl(),
    )
    # A subgraph hands its custom events to the parent's writer only when the parent has a stream.
    conf[keys.CONFIG_KEY_STREAM] = main.StreamProtocol(lambda chunk: None, set())  # type: ignore[attr-defined]
    root = _Root(
        input,
        stream=None,
        config=config,
        store=entry.store,
        cache=graph.cache,
        checkpointer=entry.checkpoints,
        nodes=graph.nodes,
        specs=graph.channels,
        input_keys=graph.input_channels,
        output_keys=graph.output_channels,
        stream_keys=graph.stream_channels_asis,
        interrupt_before=graph.interrupt_before_nodes,
        interrupt_after=graph.interrupt_after_nodes,
        manager=run,
        durability="sync",
        trigger_to_nodes=graph.trigger_to_nodes,
        migrate_checkpoint=graph._migrate_checkpoint,
        retry_policy=graph.retry_policy,
        cache_policy=graph.cache_policy,
    )
    root.tasks = {}
    root.on_writes = lambda task_id, writes: None
    entry.checkpoints.answer_next_load_with(entry.saved)
    try:
        async with root:
            loop = Loop(entry, root, any(map(_streams_tokens, run.handlers)))
            yield loop
    except BaseException as error:
        await asyncio.shield(run.on_chain_error(error))
        raise
    await run.on_chain_end(root.output)


class Loop:
    def __init__(self, entry: Entry, root: _Root, stream: bool) -> None:
        self._entry, self._root, self._stream = entry, root, stream
        self._answered: Collection[str] = entry.answers.keys()
        self._untracked = untracked_fields(entry.graph)
        # LangGraph marks every re-entry as a resume, and as having passed this checkpoint's breakpoints.
        root.config[keys.CONF][keys.CONFIG_KEY_RESUMING] = any(
            not id.startswith((APPROVAL_PREFIX, BLOCK_PREFIX)) for id in entry.answers
        )
        root.mark_call_site(None, 0)
        root.checkpoint["versions_seen"].pop(keys.INTERRUPT, None)
        if entry.saved is not None and not entry.afresh:
            root.stop = cast(int, root.checkpoint_metadata.get(_LAST_STEP, root.stop))
        self._plan()

    @property
    def checkpoint(self) -> str:
        return self._root.checkpoint["id"]

    @property
    def max_concurrency(self) -> int | None:
        return self._root.config.get("max_concurrency")

    def pause(self) -> Pause | None:
        return self._root.pause_here([task.name for task in self.due], self._answered)

    def missing_nodes(self) -> list[str]:
        """Nodes that are due but no longer in the graph. LangGraph would skip them without a word."""
        values = self._root.checkpoint["channel_values"]
        due = [name.removeprefix(_TRIGGER) for name in values if name.startswith(_TRIGGER)]
        return [name for name in due if name not in self._root.nodes]

    def require_steps_left(self) -> None:
        if self._root.step > self._root.stop:
            raise GraphRecursionError(
                f"Recursion limit of {self._root.config['recursion_limit']} reached without hitting a stop "
                "condition. Raise `recursion_limit` in the config, or retry to take as many steps again."
            )

    def is_finished(self, task: PregelTask) -> bool:
        if task.id in self._succeeded:
            return True
        if self._is_handled(task):
            return all(prepared.writes for prepared in self._prepare(task))
        return self._statuses.get(task.id, TaskStatus()).finished

    def asked(self, task: PregelTask) -> Sequence[Interrupt]:
        """The interrupts at which the task last stopped."""
        return self._statuses.get(task.id, TaskStatus()).pending_interrupts

    def narrow(self, tasks: Collection[PregelTask]) -> None:
        """Forget the other due tasks' writes, which LangGraph would scan again for each of these."""
        others = {task.id for task in self.due} - {task.id for task in tasks}
        root = self._root
        root.checkpoint_pending_writes = [w for w in root.checkpoint_pending_writes if w[0] not in others]

    async def run(self, task: PregelTask) -> TaskReport:
        """Run one task to its end, with its own retries, timeout and error handler."""
        root, graph = self._root, self._entry.graph
        report = TaskReport(self._answered, Effects(self._entry.attempt))
        token = _report.set(report)
        try:
            prepared = self._prepare(task)
            for cached in await root.amatch_cached_writes():
                root.put_writes(cached.id, cached.writes, cached=True)
            # One runner per task: a shared one would cancel the siblings of a task that fails.
            runner = PregelRunner(
                submit=cast(Any, lambda: self._submit),
                put_writes=weakref.WeakMethod(root.put_writes),
                use_astream=self._stream,
                node_error_handler_map=graph.node_error_handler_map,
                aschedule_error_handler=root.aschedule_error_handler,
            )
            todo = [each for each in prepared if not each.writes]
            async for _ in runner.atick(todo, timeout=graph.step_timeout, schedule_task=root.aaccept_push):
                pass
        except GraphInterrupt as stop:
            report.interrupts = list({each.id: each for each in stop.args[0]}.values())
        except Halted:
            pass
        except SystemExit as error:
            report.error = RuntimeError(f"The node called sys.exit({error.code!r}).").with_traceback(
                error.__traceback__
            )
        except Exception as error:
            report.error = error
            # A node's own error gets a note from LangGraph. One without is the graph's step_timeout.
            if isinstance(error, TimeoutError) and not hasattr(error, "__notes__"):
                report.governed.append(error)
        else:
            self._succeeded.add(task.id)
        finally:
            _report.reset(token)
        await drain(report.effects.in_flight)
        return report

    def close_step(self) -> None:
        """Apply the finished tasks' writes and begin saving the next checkpoint."""
        root = self._root
        for task in self.due:
            if task.id not in root.tasks:
                self._prepare(task)
        self._version_mutated_state()
        # Breakpoints are read from the checkpoint, so that running this again cannot step over one.
        with suppress(GraphInterrupt):
            root.after_tick()
        self._answered = ()
        root.config[keys.CONF][keys.CONFIG_KEY_RESUMING] = False
        self._plan()

    async def saved(self) -> None:
        """Wait until the latest checkpoint has been committed."""
        if saving := getattr(self._root, "_put_checkpoint_fut", None):
            await saving

    def output(self) -> Any:
        """What `ainvoke` returns: None if no output channel was ever written."""
        root = self._root
        names = [root.output_keys] if isinstance(root.output_keys, str) else root.output_keys
        if not self._entry.answers and root.checkpoint["channel_versions"].keys().isdisjoint(names):
            return None
        return read_channels(root.channels, root.output_keys)

    # What LangGraph holds in memory and leaves out of its checkpoints

    def untracked_state(self) -> dict[str, Any]:
        channels = self._root.channels
        state = {name: channels[name].get() for name in self._untracked if channels[name].is_available()}
        sends = channels[keys.TASKS].get() if channels[keys.TASKS].is_available() else []
        if any(map(self._has_untracked, sends)):
            state[keys.TASKS] = sends
        return state

    def watch_untracked_writes(self, keep: Callable[[str, Writes], None]) -> None:
        """Call `keep` with the whole writes of each task that LangGraph will save only a part of."""

        def on_writes(task_id: str, writes: Writes) -> None:
            partial = any(
                c in self._untracked or (c == keys.TASKS and self._has_untracked(v)) for c, v in writes
            )
            if partial and keys.ERROR not in dict(writes):
                keep(task_id, list(writes))

        self._root.on_writes = on_writes

    def restore_untracked(self, state: Mapping[str, Any], writes: Mapping[str, Writes]) -> None:
        root = self._root
        for name, value in state.items():
            if name in root.channels:
                root.channels[name].update(value if name == keys.TASKS else [value])
        kept = [write for write in root.checkpoint_pending_writes if write[0] not in writes]
        root.checkpoint_pending_writes = kept + [(id, c, v) for id, whole in writes.items() for c, v in whole]
        self._plan()

    def _has_untracked(self, send: Any) -> bool:
        return isinstance(send.arg, dict) and not self._untracked.isdisjoint(send.arg)

    def _plan(self) -> None:
        root = self._root
        root.tasks = {}
        due = _algo.prepare_next_tasks(
            root.checkpoint,
            [],
            root.nodes,
            root.channels,
            root.managed,
            root.config,
            root.step,
            root.stop,
            for_execution=False,
            trigger_to_nodes=root.trigger_to_nodes,
            updated_channels=root.updated_channels,
        )
        self.due = list(due.values())
        self._succeeded: set[str] = set()
        self._statuses = read_task_statuses(root.checkpoint_pending_writes)
        self._writes: defaultdict[str, list[Any]] = defaultdict(list)
        for write in root.checkpoint_pending_writes:
            self._writes[write[0]].append(write)

    def _is_handled(self, task: PregelTask) -> bool:
        """Whether the task failed earlier and was passed to its error handler."""
        return any(write[1] == keys.ERROR_SOURCE_NODE for write in self._writes[task.id])

    def _prepare(self, task: PregelTask) -> list[Any]:
        """Make this one task ready to run, with its handler if it has failed before."""
        root = self._root
        prepared: Any = _algo.prepare_single_task(
            task.path[:2],
            task.id,
            checkpoint=root.checkpoint,
            checkpoint_id_bytes=bytes.fromhex(self.checkpoint.replace("-", "")),
            checkpoint_null_version=_algo.checkpoint_null_version(root.checkpoint),
            pending_writes=self._writes[task.id],
            processes=root.nodes,
            channels=root.channels,
            managed=root.managed,
            config=root.config,
            step=root.step,
            stop=root.stop,
            for_execution=True,
            store=root.store,
            checkpointer=root.checkpointer,
            manager=root.manager,
            retry_policy=root.retry_policy,
            cache_policy=root.cache_policy,
        )
        group = {task.id: prepared}
        if self._is_handled(task):
            everything, root.tasks = root.tasks, group
            root._resume_error_handlers_if_applicable()
            root.tasks = everything
        for id, each in group.items():
            each.writes.extend(self._statuses.get(id, TaskStatus()).output)
            root._reapplied_task_ids.add(id)
        root.tasks.update(group)
        return list(group.values())

    def _submit(self, call: Any, *args: Any, **options: Any) -> Any:
        # `run` reports a task's error. The loop must not raise it a second time as it closes.
        return self._root.submit(call, *args, **{**options, "__reraise_on_exit__": False})

    def _version_mutated_state(self) -> None:
        """The PostgreSQL saver skips channels with no new version, and would lose a change made in place."""
        root = self._root
        written = {channel for task in root.tasks.values() for channel, _ in task.writes}
        versions: Any = root.checkpoint["channel_versions"]
        for name, value in root.checkpoint["channel_values"].items():
            unwritten = name not in written and name not in root.trigger_to_nodes and name != keys.TASKS
            if unwritten and self._entry.checkpoints.changed_in_place(value):
                versions[name] = self._entry.checkpoints.get_next_version(versions[name], None)


def is_entry_task(task: PregelTask) -> bool:
    """Whether this is the hidden task that writes a StateGraph's input into its state."""
    return task.name == START


def is_interrupt_id(text: str) -> bool:
    return is_xxh3_128_hexdigest(text)


def untracked_fields(graph: Pregel[Any, Any, Any, Any]) -> frozenset[str]:
    return frozenset(name for name, spec in graph.channels.items() if isinstance(spec, UntrackedValue))


def empty_channel(spec: BaseChannel[Any, Any, Any]) -> BaseChannel[Any, Any, Any]:
    return spec.from_checkpoint(MISSING)


def coerce_context(graph: Pregel[Any, Any, Any, Any], context: Any) -> Any:
    return main._coerce_context(graph.context_schema, context)


def server_runtime(store: BaseStore, context: Any) -> Any:
    """What LangGraph's own server hands to a graph factory that asks for its runtime."""
    from langgraph_sdk.runtime import _ExecutionRuntime

    return _ExecutionRuntime(access_context="threads.create_run", store=store, context=context)


def _streams_tokens(handler: Any) -> bool:
    return bool(main._is_stream_handler(handler))  # type: ignore[attr-defined]


def _outrun_clock(checkpoint_id: str) -> None:
    """Make the next checkpoint's id sort after this one's, even if a worker with a faster clock made it.

    The latest checkpoint is the one with the highest id, and ids are timestamps.
    """
    made_at = checkpoint_ids.UUID(checkpoint_id).time
    if made_at > (checkpoint_ids._last_v6_timestamp or 0):
        checkpoint_ids._last_v6_timestamp = made_at  # type: ignore[assignment]


def _hook_loop(name: str, nested: type[_Nested]) -> None:
    stock = getattr(main, name)

    def make(*args: Any, **options: Any) -> Any:
        return (stock if _report.get(None) is None else nested)(*args, **options)

    setattr(main, name, make)


def _scoped(task: Any) -> Any:
    """The task, with its effects' scope around each of its attempts."""
    report = _report.get(None)
    if report is None:
        return task
    site, body = task.config[keys.CONF][_CALL_SITE], task.proc
    place = report.called.get(task.id)
    if place is None and site.scope is None:
        place = Place(task.id, None)
    elif place is None:
        step = task.config["metadata"]["langgraph_step"] - site.first_step
        place = Place(digest(site.scope.place, site.number, step, task.name, task.path), site.scope)
    if declared := report.effects.attempt.protected_nodes.get(task.name):
        # The first part is the node. The rest are its writers and routers, which must run every time.
        node, *writers = body.steps if isinstance(body, RunnableSeq) else [body]
        protected = ProtectedNode(node, declared, site.volatile)
        body = RunnableSeq(protected, *writers) if writers else protected
    return dataclasses.replace(task, proc=Scoped(body, report.effects, task.id, task.name, place))


def _hook_task_runner(name: str) -> None:
    stock = getattr(_runner, name)
    setattr(_runner, name, lambda task, *args, **options: stock(_scoped(task), *args, **options))


def _hook_scratchpad() -> None:
    stock = _algo._scratchpad

    def scratchpad(
        parent: Any, writes: Any, task_id: str, ns: str, resume_map: Any, step: int, stop: int
    ) -> Any:
        if not isinstance(resume_map, _Answers):
            return stock(parent, writes, task_id, ns, resume_map, step, stop)
        # LangGraph also takes an answer to a task's first interrupt as one to any later interrupt.
        pad = stock(parent, writes, task_id, ns, None, step, stop)
        while (next_id := _interrupt_id(ns, len(pad.resume))) in resume_map:
            pad.resume.append(resume_map[next_id])
        return pad

    _algo._scratchpad = scratchpad  # type: ignore[assignment]


_hook_loop("AsyncPregelLoop", _NestedAsync)
_hook_loop("SyncPregelLoop", _NestedSync)
_hook_task_runner("arun_with_retry")
_hook_task_runner("run_with_retry")
_hook_scratchpad()

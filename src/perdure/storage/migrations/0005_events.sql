-- Who started the thread. `requester` changes with each turn, and this never does.
ALTER TABLE perdure_threads ADD COLUMN owner TEXT;
UPDATE perdure_threads SET owner = (
    SELECT min(actor) FROM perdure_journal j WHERE j.thread_id = perdure_threads.id AND j.event = 'started'
);
CREATE INDEX perdure_threads_by_owner ON perdure_threads (owner, created_at);

-- A digest of each entry of the config's metadata, to find threads by without storing it in the clear.
CREATE TABLE perdure_labels (
    label     TEXT NOT NULL,
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    PRIMARY KEY (label, thread_id)
);
CREATE INDEX perdure_labels_by_thread ON perdure_labels (thread_id);

-- Digests of the roles and people that an approval's policy names. See audiences.py.
ALTER TABLE perdure_questions ADD COLUMN audience TEXT NOT NULL DEFAULT '';
CREATE INDEX perdure_questions_open ON perdure_questions (asked_at) WHERE answer_id IS NULL AND closed_at IS NULL;

-- The event log. Numbers start at 1 and have no gaps, because writers hold the thread's row lock.
CREATE TABLE perdure_events (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    number    BIGINT NOT NULL,
    at        DOUBLE PRECISION NOT NULL,
    type      TEXT NOT NULL,
    step      TEXT,                   -- of step_started and step_finished; '' for the state event that closes a step
    data_json TEXT NOT NULL,
    PRIMARY KEY (thread_id, number)
);
CREATE INDEX perdure_events_by_step ON perdure_events (thread_id, step, number) WHERE step IS NOT NULL;

-- The state that the log's changes add up to at one event, so that readers need not start from the first.
CREATE TABLE perdure_snapshots (
    thread_id  TEXT PRIMARY KEY REFERENCES perdure_threads (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    state_json TEXT NOT NULL
);

-- The stretch of the log that each AG-UI run shows. Any gateway process makes the same stream of it.
CREATE TABLE perdure_agui_runs (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id        TEXT NOT NULL,
    turn      INTEGER,                -- if it began one
    run_json  TEXT NOT NULL,
    PRIMARY KEY (thread_id, id)
);

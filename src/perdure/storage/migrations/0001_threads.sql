-- One file serves SQLite and PostgreSQL. BYTEA columns hold `encoding.encode` output, and *_json
-- columns hold ASCII-only JSON, for readers who lack the graph's classes. Times are Unix seconds.

-- The graphs that workers have served, so that a client can refuse an unknown one with no worker up.
CREATE TABLE perdure_graphs (
    task_queue  TEXT NOT NULL,
    name        TEXT NOT NULL,
    shape_json  TEXT NOT NULL,
    source_json TEXT,
    PRIMARY KEY (task_queue, name)
);

CREATE TABLE perdure_threads (
    id          TEXT PRIMARY KEY,
    graph       TEXT NOT NULL,
    task_queue  TEXT NOT NULL,
    source_json TEXT,
    fingerprint TEXT NOT NULL,
    options     BYTEA NOT NULL,
    execution   BIGINT NOT NULL,
    stage       TEXT NOT NULL CHECK (stage IN ('registered', 'launched', 'admitted', 'rejected')),
    retried_at  TEXT,
    state       TEXT NOT NULL CHECK (
        state IN ('running', 'waiting', 'paused', 'blocked', 'completed', 'failed', 'cancelled')
    ),
    reason      TEXT,
    created_at  DOUBLE PRECISION NOT NULL,
    updated_at  DOUBLE PRECISION NOT NULL
);
CREATE INDEX perdure_threads_by_age ON perdure_threads (created_at);
CREATE INDEX perdure_threads_by_state ON perdure_threads (state, created_at);

-- A thread's large values, kept apart from the row that every step reads.
CREATE TABLE perdure_values (
    thread_id  TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    name       TEXT NOT NULL CHECK (name IN ('input', 'result', 'error')),
    value      BYTEA,
    value_json TEXT,
    PRIMARY KEY (thread_id, name)
);

-- Interrupts and static breakpoints. answer_id names the one answer that won.
CREATE TABLE perdure_questions (
    thread_id     TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id            TEXT NOT NULL,
    checkpoint_id TEXT NOT NULL,
    task_id       TEXT NOT NULL,
    position      INTEGER NOT NULL,
    node          TEXT NOT NULL,
    value         BYTEA NOT NULL,
    value_json    TEXT NOT NULL,
    schema_json   TEXT,
    answer_id     TEXT,
    asked_at      DOUBLE PRECISION NOT NULL,
    closed_at     DOUBLE PRECISION,
    PRIMARY KEY (thread_id, id)
);
CREATE INDEX perdure_questions_by_checkpoint ON perdure_questions (thread_id, checkpoint_id);

-- Every answer that was sent, refused ones too. verdict is NULL until it has been decided.
CREATE TABLE perdure_answers (
    thread_id   TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id          TEXT NOT NULL,
    question_id TEXT NOT NULL,
    value       BYTEA NOT NULL,
    value_json  TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    sender      TEXT,
    verdict     TEXT CHECK (verdict IN ('accepted', 'repeated', 'refused')),
    reason      TEXT,
    sent_at     DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (thread_id, id)
);

-- UntrackedValue channels on their way from one activity to the next. Emptied when the run stops.
CREATE TABLE perdure_untracked (
    thread_id     TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    checkpoint_id TEXT NOT NULL,
    task_id       TEXT NOT NULL,
    value         BYTEA NOT NULL,
    PRIMARY KEY (thread_id, checkpoint_id, task_id)
);

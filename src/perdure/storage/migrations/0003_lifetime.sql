ALTER TABLE perdure_threads ADD COLUMN turn INTEGER NOT NULL DEFAULT 1;
-- A request to stop: pause, cancel, interrupt or fail. A pause stays set until the thread is resumed.
ALTER TABLE perdure_threads ADD COLUMN stopping TEXT;
ALTER TABLE perdure_threads ADD COLUMN stop_reason TEXT;
-- Why the thread cannot go on, and the version of the graph that found it so.
ALTER TABLE perdure_threads ADD COLUMN obstacle TEXT;
ALTER TABLE perdure_threads ADD COLUMN obstacle_version TEXT;
ALTER TABLE perdure_threads ADD COLUMN version TEXT;
-- One object of old to new node names for each migration, oldest first.
ALTER TABLE perdure_threads ADD COLUMN renames_json TEXT NOT NULL DEFAULT '[]';
-- Until a compensation is finished: the state to go back to.
ALTER TABLE perdure_threads ADD COLUMN compensating TEXT;
ALTER TABLE perdure_threads ADD COLUMN compensated_turn INTEGER;
ALTER TABLE perdure_threads ADD COLUMN timers BYTEA;
CREATE INDEX perdure_threads_stopping ON perdure_threads (id) WHERE stopping IS NOT NULL AND state = 'running';

-- The version of the graph that asked it, or 'stale' if its node should ask again.
ALTER TABLE perdure_questions ADD COLUMN version TEXT;
-- Its node went on to ask something else, under another id. Its answer is never used.
ALTER TABLE perdure_questions ADD COLUMN withdrawn INTEGER NOT NULL DEFAULT 0;
ALTER TABLE perdure_questions ADD COLUMN expires_at DOUBLE PRECISION;
ALTER TABLE perdure_questions ADD COLUMN escalated_to TEXT;
ALTER TABLE perdure_decisions ADD COLUMN escalated_to TEXT;

ALTER TABLE perdure_effects ADD COLUMN origin TEXT;      -- the module that declared it
ALTER TABLE perdure_effects ADD COLUMN arguments BYTEA;  -- as sent, for its compensation
ALTER TABLE perdure_effects ADD COLUMN tool_call TEXT;
ALTER TABLE perdure_effects ADD COLUMN undoes TEXT;      -- the effect that this one helps to compensate
ALTER TABLE perdure_effects ADD COLUMN compensated_at DOUBLE PRECISION;
CREATE INDEX perdure_effect_users ON perdure_effect_uses (effect_id);

-- All that can be asked of a thread, other than an answer. verdict is NULL until it has been decided.
CREATE TABLE perdure_orders (
    thread_id     TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id            TEXT NOT NULL,
    kind          TEXT NOT NULL,
    key           TEXT,               -- a turn's request id, or a callback's name
    body          BYTEA NOT NULL,
    fingerprint   TEXT NOT NULL,
    sender        TEXT,
    sent_at       DOUBLE PRECISION NOT NULL,
    verdict       TEXT CHECK (verdict IN ('accepted', 'repeated', 'refused')),
    reason        TEXT,
    number        INTEGER,            -- a turn's number, or an update's place in line
    stage         TEXT CHECK (stage IN ('queued', 'deferred', 'applied', 'dropped')),
    checkpoint_id TEXT,               -- where an update was applied
    PRIMARY KEY (thread_id, id)
);
CREATE INDEX perdure_orders_by_kind ON perdure_orders (thread_id, kind, stage);

-- The workflow keeps one Temporal timer, for the earliest of these. Times are on Temporal's clock.
CREATE TABLE perdure_alarms (
    thread_id   TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    question_id TEXT NOT NULL,        -- '' for the thread itself
    kind        TEXT NOT NULL,
    due_at      DOUBLE PRECISION NOT NULL,
    detail      BYTEA NOT NULL,
    is_local    INTEGER NOT NULL DEFAULT 0,  -- still on the clock of the client that set it
    PRIMARY KEY (thread_id, question_id, kind, due_at)
);

-- Notices that the hook or the webhook has not taken yet.
CREATE TABLE perdure_notices (
    thread_id   TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id          TEXT NOT NULL,
    question_id TEXT NOT NULL,
    event       TEXT NOT NULL,
    attempts    INTEGER NOT NULL DEFAULT 0,
    made_at     DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (thread_id, id)
);

CREATE TABLE perdure_budgets (
    thread_id   TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    agent       TEXT NOT NULL,        -- '' for the whole thread
    steps       DOUBLE PRECISION NOT NULL DEFAULT 0,
    seconds     DOUBLE PRECISION NOT NULL DEFAULT 0,
    tokens      DOUBLE PRECISION NOT NULL DEFAULT 0,
    cost        DOUBLE PRECISION NOT NULL DEFAULT 0,
    effects     DOUBLE PRECISION NOT NULL DEFAULT 0,
    limits_json TEXT NOT NULL DEFAULT '{}',
    revision    INTEGER NOT NULL DEFAULT 0,  -- grows whenever someone sets the limits
    PRIMARY KEY (thread_id, agent)
);

-- The replies of tools that finished in a task that did not, for a later turn to keep.
CREATE TABLE perdure_tool_replies (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    tool_call TEXT NOT NULL,
    value     BYTEA NOT NULL,
    PRIMARY KEY (thread_id, tool_call)
);

-- Audit entries that no other table holds.
CREATE TABLE perdure_journal (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id        TEXT NOT NULL,
    at        DOUBLE PRECISION NOT NULL,
    event     TEXT NOT NULL,
    actor     TEXT,
    subject   TEXT NOT NULL,
    detail    TEXT NOT NULL,
    PRIMARY KEY (thread_id, id)
);

CREATE TABLE perdure_versions (
    version      TEXT PRIMARY KEY,
    outline_json TEXT NOT NULL
);

CREATE TABLE perdure_facts (
    name       TEXT PRIMARY KEY,
    value_json TEXT NOT NULL
);

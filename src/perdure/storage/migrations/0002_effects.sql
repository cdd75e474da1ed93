ALTER TABLE perdure_threads ADD COLUMN requester TEXT;
ALTER TABLE perdure_answers ADD COLUMN roles_json TEXT NOT NULL DEFAULT '[]';

-- The highest token that has claimed each part of a thread's step. See leases.py.
CREATE TABLE perdure_leases (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    slot      INTEGER NOT NULL,
    execution BIGINT NOT NULL,
    activity  BIGINT NOT NULL,
    attempt   INTEGER NOT NULL,
    PRIMARY KEY (thread_id, slot)
);

-- The ledger. It has no foreign key to a thread, because a business key outlives the thread that used it.
CREATE TABLE perdure_effects (
    id             TEXT PRIMARY KEY,
    key            TEXT NOT NULL,
    name           TEXT NOT NULL,
    place          TEXT NOT NULL,     -- the task that called it
    ordinal        INTEGER,           -- which call of this name in that task; NULL under a business key
    node           TEXT NOT NULL,
    idempotent     INTEGER NOT NULL,
    fingerprint    TEXT NOT NULL,     -- of the arguments as the graph gave them
    arguments_json TEXT NOT NULL,     -- as sent, after any edit by an approver
    state          TEXT NOT NULL CHECK (state IN ('proposed', 'sent', 'done', 'not_done')),
    sends          INTEGER NOT NULL DEFAULT 0,
    errors         INTEGER NOT NULL DEFAULT 0,  -- sends that raised
    lookup_errors  INTEGER NOT NULL DEFAULT 0,
    doubted_at     DOUBLE PRECISION,  -- when the latest send was known to have ended without a receipt
    survived       INTEGER NOT NULL DEFAULT 0,  -- not done, and the task caught that and went on
    note           TEXT,
    receipt        BYTEA,
    receipt_json   TEXT,
    created_at     DOUBLE PRECISION NOT NULL,
    CHECK ((state = 'done') = (receipt IS NOT NULL))
);
CREATE INDEX perdure_effects_by_place ON perdure_effects (place, name);

-- Each send: its intent is committed before the call. A worker that has lost its lease may still fill
-- in the receipt of its own row here, and nothing else.
CREATE TABLE perdure_sends (
    effect_id    TEXT NOT NULL REFERENCES perdure_effects (id) ON DELETE CASCADE,
    number       INTEGER NOT NULL,
    nonce        TEXT NOT NULL,
    thread_id    TEXT NOT NULL,
    slot         INTEGER NOT NULL,
    execution    BIGINT NOT NULL,
    activity     BIGINT NOT NULL,
    attempt      INTEGER NOT NULL,
    grant_id     TEXT,
    sent_at      DOUBLE PRECISION NOT NULL,
    receipt      BYTEA,
    receipt_json TEXT,
    PRIMARY KEY (effect_id, number)
);

CREATE TABLE perdure_effect_uses (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    effect_id TEXT NOT NULL REFERENCES perdure_effects (id) ON DELETE CASCADE,
    PRIMARY KEY (thread_id, effect_id)
);

-- Grants and rejections. The id is that of the question which was decided.
CREATE TABLE perdure_decisions (
    thread_id      TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    id             TEXT NOT NULL,
    scope          TEXT NOT NULL,     -- one call of one effect, with one fingerprint
    action         TEXT NOT NULL,
    approved       INTEGER NOT NULL,
    authorized     INTEGER NOT NULL,  -- an authorizer allowed it, so one must allow its use
    edits          BYTEA NOT NULL,
    deciders_json  TEXT NOT NULL,
    reason         TEXT,
    decided_at     DOUBLE PRECISION NOT NULL,
    expires_at     DOUBLE PRECISION NOT NULL,
    voided_at      DOUBLE PRECISION,
    void_reason    TEXT,
    PRIMARY KEY (thread_id, id)
);
CREATE UNIQUE INDEX perdure_decisions_in_force ON perdure_decisions (thread_id, scope) WHERE voided_at IS NULL;

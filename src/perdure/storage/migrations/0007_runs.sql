-- Each input on a thread. perdure_runs holds Temporal's workflow runs. The thread's row repeats the number,
-- graph and requester of the latest run that has begun, so that one locked row says where the thread is.
CREATE TABLE perdure_thread_runs (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    number    INTEGER NOT NULL,
    graph     TEXT NOT NULL,
    requester TEXT,
    input     BYTEA NOT NULL,
    options   BYTEA,                  -- its context and config; NULL for the thread's own
    stage     TEXT NOT NULL CHECK (stage IN ('queued', 'begun', 'dropped')),
    PRIMARY KEY (thread_id, number)
);
CREATE INDEX perdure_thread_runs_queued ON perdure_thread_runs (thread_id, number) WHERE stage = 'queued';

-- A fork's first run has the number that its source had reached. backfills.py moves the later runs.
INSERT INTO perdure_thread_runs
SELECT t.id, coalesce(
    (SELECT min(number) - 1 FROM perdure_orders WHERE thread_id = t.id AND kind = 'send' AND stage IS NOT NULL),
    t.turn
), t.graph, t.owner, v.value, NULL, 'begun'
FROM perdure_threads t JOIN perdure_values v ON v.thread_id = t.id AND v.name = 'input';
DELETE FROM perdure_values WHERE name = 'input';

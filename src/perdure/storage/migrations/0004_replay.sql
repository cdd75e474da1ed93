-- Temporal's runs of each thread. It links those that continue as new, but not retries and later turns.
CREATE TABLE perdure_runs (
    thread_id TEXT NOT NULL REFERENCES perdure_threads (id) ON DELETE CASCADE,
    run_id    TEXT NOT NULL,
    PRIMARY KEY (thread_id, run_id)
);

-- The ids of the task that first called the effect, and of those that it ran within, with spaces between.
ALTER TABLE perdure_effect_uses ADD COLUMN tasks TEXT NOT NULL DEFAULT '';

-- A fork keeps its source's checkpoint ids, and so its task ids. The salt gives it keys of its own.
ALTER TABLE perdure_threads ADD COLUMN fork_salt TEXT;
ALTER TABLE perdure_threads ADD COLUMN forked_at TEXT;
-- Replay starts after this checkpoint: those before it were pruned, or made before a migration.
ALTER TABLE perdure_threads ADD COLUMN replay_floor TEXT;

ALTER TABLE calls ADD COLUMN project TEXT NOT NULL DEFAULT ''; -- the agent's working directory
ALTER TABLE calls ADD COLUMN agent TEXT NOT NULL DEFAULT ''; -- the client program
ALTER TABLE calls ADD COLUMN purpose TEXT NOT NULL DEFAULT ''; -- 'refresh' for a call of acsd's own

-- `saved_usd` by lever. The remainder is the reply cache's if `reply_cache` is set, and otherwise the stable prefix's.
ALTER TABLE calls ADD COLUMN saved_markers_usd REAL NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN saved_lifetime_usd REAL NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN saved_refreshes_usd REAL NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN saved_trims_usd REAL NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN saved_carry_usd REAL NOT NULL DEFAULT 0;

ALTER TABLE calls ADD COLUMN client_tokens INTEGER; -- the size of the client's own prompt, if a shaped one was sent
ALTER TABLE calls ADD COLUMN cache_ttl_seconds REAL; -- the TTL that the request asked for, if the provider has a choice
ALTER TABLE calls ADD COLUMN pause_kind TEXT NOT NULL DEFAULT ''; -- a PauseKind; empty for a side call or a refresh

CREATE TABLE lever_states (
    album TEXT PRIMARY KEY,
    state TEXT NOT NULL -- JSON: the album's baseline, cache entry and net saving by lever. It has no text
);

-- A breaker's state follows from the amounts, so it is no longer stored.
CREATE TABLE new_accounts (
    scope TEXT NOT NULL, -- session, daily or total
    name TEXT NOT NULL, -- the budget session, the local date, or empty
    last_call INTEGER NOT NULL DEFAULT 0, -- the newest row of `calls` that is counted, or that a reset has passed
    usd REAL NOT NULL DEFAULT 0,
    tokens INTEGER NOT NULL DEFAULT 0,
    checked_at REAL NOT NULL DEFAULT 0,
    granted_usd REAL NOT NULL DEFAULT 0, -- added to the limit by `acsd budget add`
    granted_tokens INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, name)
) WITHOUT ROWID;
INSERT INTO new_accounts SELECT scope, name, last_call, usd, tokens, checked_at, 0, 0 FROM accounts;
DROP TABLE accounts;
ALTER TABLE new_accounts RENAME TO accounts;

-- The latest reading of each quota window of a subscription plan.
CREATE TABLE quotas (
    credential TEXT NOT NULL,
    window TEXT NOT NULL, -- such as 5h, 7d or 7d_opus
    plan TEXT NOT NULL,
    used_percent REAL NOT NULL,
    resets_at REAL, -- NULL if unreported
    observed_at REAL NOT NULL,
    model TEXT, -- the window limits the models whose name contains this; NULL if it limits none
    granted_percent REAL NOT NULL DEFAULT 0, -- added to the limit by `acsd budget add`, until the window resets
    PRIMARY KEY (credential, window)
) WITHOUT ROWID;

-- Why an agent's latest call was rejected or warned of.
CREATE TABLE alerts (
    kind TEXT NOT NULL, -- budget, price or loop
    caller TEXT NOT NULL, -- a hash that identifies the agent within its budget session
    budget_session TEXT NOT NULL,
    expires_at REAL NOT NULL,
    is_blocking INTEGER NOT NULL,
    message TEXT NOT NULL,
    remedy TEXT NOT NULL,
    required_usd REAL NOT NULL, -- the call that did not fit; the alert ends as soon as it would
    required_tokens INTEGER NOT NULL,
    PRIMARY KEY (kind, caller)
) WITHOUT ROWID;

-- What `acsd run` registered for a run. A run from an earlier format has no row.
CREATE TABLE runs (
    run TEXT PRIMARY KEY,
    is_ephemeral INTEGER NOT NULL, -- its text is kept in memory only
    project TEXT NOT NULL -- its working directory, or empty
) WITHOUT ROWID;

-- The session of each call. A call's member key is its session key, or else its album, or else its budget session.
-- A member is assigned once, at its first call, so a session's name never changes.
CREATE TABLE session_members (
    member TEXT PRIMARY KEY,
    session TEXT NOT NULL, -- the root key: the main agent's member key, or the budget session of its run
    first_call INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX session_members_by_session ON session_members (session);

CREATE VIEW member_calls AS
SELECT id, coalesce(nullif(session_key, ''), album, budget_session) AS member,
       lane, session_key, task_id, run_id, budget_session
FROM calls;

-- Inserting a member's first call here assigns the member to a session.
CREATE TRIGGER member_added INSTEAD OF INSERT ON member_calls BEGIN
    INSERT INTO session_members VALUES (new.member, coalesce(
        CASE
            -- The conversations of a run that sends no ids are one session.
            WHEN new.lane = 'main' THEN iif(new.session_key = '' AND new.run_id != '', new.budget_session, NULL)
            -- A nested sub-agent is keyed by its parent, which is itself a task of the session.
            WHEN new.session_key != '' AND new.task_id != '' THEN (
                SELECT session FROM member_calls CROSS JOIN session_members USING (member)
                WHERE id BETWEEN new.id - 1000 AND new.id - 1 AND task_id = new.session_key ORDER BY id DESC LIMIT 1
            )
            -- A sub-agent that does not name its parent belongs to the last main agent under the same budget.
            ELSE (
                SELECT session FROM member_calls CROSS JOIN session_members USING (member)
                WHERE budget_session = new.budget_session AND id < new.id AND lane = 'main' ORDER BY id DESC LIMIT 1
            )
        END,
        new.member
    ), new.id);
END;

INSERT INTO member_calls
SELECT * FROM member_calls WHERE id IN (SELECT min(id) FROM member_calls GROUP BY member) ORDER BY id;

CREATE TRIGGER call_added AFTER INSERT ON calls
WHEN coalesce(nullif(new.session_key, ''), new.album, new.budget_session) NOT IN (SELECT member FROM session_members)
BEGIN
    INSERT INTO member_calls SELECT * FROM member_calls WHERE id = new.id;
END;

-- A cache of partial sums over the calls up to max(last_call). Each row lies within one quarter of an hour.
CREATE TABLE call_rollups (
    last_call INTEGER NOT NULL,
    started_at REAL NOT NULL, -- of the row's first call
    last_at REAL NOT NULL, -- of its last call; 0 for acsd's own calls
    session TEXT NOT NULL,
    member TEXT NOT NULL,
    album TEXT,
    budget_session TEXT NOT NULL,
    lane TEXT NOT NULL,
    task_id TEXT NOT NULL,
    task_name TEXT NOT NULL,
    batch_name TEXT NOT NULL,
    group_name TEXT NOT NULL,
    model TEXT NOT NULL,
    project TEXT NOT NULL,
    agent TEXT NOT NULL,
    -- The sums are named by their JSON keys.
    calls INTEGER NOT NULL,
    inputTokens INTEGER NOT NULL,
    cacheReadTokens INTEGER NOT NULL,
    cacheWriteTokens INTEGER NOT NULL,
    outputTokens INTEGER NOT NULL,
    costUsd REAL NOT NULL,
    savedUsd REAL NOT NULL,
    wouldSaveUsd REAL NOT NULL,
    unpricedCalls INTEGER NOT NULL,
    estimatedCalls INTEGER NOT NULL,
    replyCacheHits INTEGER NOT NULL,
    reportedTokens INTEGER NOT NULL,
    failedCalls INTEGER NOT NULL,
    observedCalls INTEGER NOT NULL,
    refreshCalls INTEGER NOT NULL,
    savedPrefixUsd REAL NOT NULL,
    savedMarkersUsd REAL NOT NULL,
    savedLifetimeUsd REAL NOT NULL,
    savedRefreshesUsd REAL NOT NULL,
    savedTrimsUsd REAL NOT NULL,
    savedCarryUsd REAL NOT NULL,
    savedRepliesUsd REAL NOT NULL
);
CREATE INDEX call_rollups_by_last_call ON call_rollups (last_call);
CREATE INDEX call_rollups_by_time ON call_rollups (started_at);
CREATE INDEX call_rollups_by_member ON call_rollups (member);

CREATE TRIGGER call_updated AFTER UPDATE ON calls BEGIN DELETE FROM call_rollups; END;
CREATE TRIGGER call_deleted AFTER DELETE ON calls BEGIN DELETE FROM call_rollups; END;

-- A cache of each album's redacted title.
CREATE TABLE album_titles (
    album TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    used_at REAL NOT NULL -- of the album; an empty title is computed again after the next call
) WITHOUT ROWID;

CREATE TRIGGER title_deleted AFTER DELETE ON albums BEGIN DELETE FROM album_titles WHERE album = old.id; END;

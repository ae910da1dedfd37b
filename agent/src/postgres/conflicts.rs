//! Ends the sessions that hold a standby's replay up while an election waits for it.
//!
//! A disconnected standby has `max_standby_streaming_delay` at 0, but replay loads no settings while it waits for a
//! query.

use anyhow::Result;
use tokio_postgres::Client;

/// `pg_blocking_pids` knows nothing of replay, so the holders of a lock are looked up.
/// For a snapshot, a buffer or a temporary file, any transaction may be one.
const END: &str = "
    SELECT pg_terminate_backend(session.pid) FROM pg_stat_get_activity(NULL) replay, pg_stat_get_activity(NULL) session
    WHERE replay.backend_type = 'startup' AND session.backend_type IN ('client backend', 'walsender')
      AND session.pid <> pg_backend_pid()
      AND CASE WHEN replay.wait_event_type = 'Lock' THEN session.pid IN (
                   SELECT held.pid FROM pg_lock_status() wanted JOIN pg_lock_status() held USING (database, relation)
                   WHERE wanted.pid = replay.pid AND NOT wanted.granted AND held.granted)
               WHEN replay.wait_event_type = 'BufferPin' OR starts_with(replay.wait_event, 'RecoveryConflict')
               THEN session.pid IN (SELECT pid FROM pg_lock_status() WHERE locktype = 'virtualxid') END";

pub async fn end(client: &Client) -> Result<()> {
    let sessions = client.query_typed(END, &[]).await?.len();
    if sessions > 0 {
        tracing::warn!(sessions, "ended sessions that held replay up during an election");
    }
    Ok(())
}

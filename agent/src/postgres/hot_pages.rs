//! The parts of the relations' files that are in `shared_buffers`.

use anyhow::Result;
use howdah_contract::pod::PEER_ROLE;
use tokio_postgres::Client;

pub const FUNCTION: &str = "howdah.buffers";

/// Each row covers up to 128 pages of one file, and the most used come first. In a select list the function streams.
const LIST: &str = "
    SELECT (page).database, (page).relation, min((page).block), max((page).block)
    FROM (SELECT howdah.buffers() AS page OFFSET 0) buffers
    WHERE (page).fork = 0 AND (page).tablespace = 1663
    GROUP BY 1, 2, (page).block / 128 ORDER BY sum((page).uses) DESC LIMIT 16384";
/// The kernel then charges the pages to PostgreSQL's container, and not to the agent's.
const READ: &str = "
    SELECT coalesce(length(pg_read_binary_file(
        concat_ws('.', format('base/%s/%s', $1::oid, $2::oid), nullif($3::int8 / pages, 0)),
        $3 % pages * size, ($4::int8 - $3 + 1) * size, true)), 0)
    FROM CAST(current_setting('block_size') AS int8) size,
         CAST(pg_size_bytes(current_setting('segment_size')) / size AS int8) pages";
const ROOM: &str = "SELECT pg_size_bytes(current_setting('effective_cache_size')) / 2";

pub struct Range {
    database: u32,
    relation: u32,
    first_block: i64,
    last_block: i64,
}

/// It is `pg_buffercache`'s, and leaves that extension for users to create.
pub fn definition() -> String {
    format!(
        "CREATE SCHEMA IF NOT EXISTS howdah;
         CREATE OR REPLACE FUNCTION {FUNCTION}(
             OUT id int4, OUT relation oid, OUT tablespace oid, OUT database oid, OUT fork int2, OUT block int8,
             OUT is_dirty bool, OUT uses int2, OUT pins int4
         ) RETURNS SETOF record LANGUAGE C AS '$libdir/pg_buffercache', 'pg_buffercache_pages';
         REVOKE ALL ON FUNCTION {FUNCTION} FROM PUBLIC;
         GRANT USAGE ON SCHEMA howdah TO {PEER_ROLE};
         GRANT EXECUTE ON FUNCTION {FUNCTION} TO {PEER_ROLE}"
    )
}

pub async fn list(client: &Client) -> Result<Vec<Range>> {
    let range = |row: &tokio_postgres::Row| {
        let (database, relation) = (row.try_get(0)?, row.try_get(1)?);
        Ok(Range { database, relation, first_block: row.try_get(2)?, last_block: row.try_get(3)? })
    };
    client.query_typed(LIST, &[]).await?.iter().map(range).collect()
}

/// Into the kernel's cache, as far as they fit. Returns the bytes read.
pub async fn read(client: &Client, ranges: &[Range]) -> Result<i64> {
    let (room, statement) = (client.query_one(ROOM, &[]).await?.try_get::<_, i64>(0)?, client.prepare(READ).await?);
    let mut bytes = 0;
    for Range { database, relation, first_block, last_block } in ranges {
        let row = client.query_one(&statement, &[database, relation, first_block, last_block]).await?;
        bytes += i64::from(row.try_get::<_, i32>(0)?);
        if bytes >= room {
            break;
        }
    }
    Ok(bytes)
}

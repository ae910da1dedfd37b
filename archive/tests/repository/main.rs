//! The repository against a real S3 server, a folder and real PostgreSQL, and against mocks for what those cannot do.
//!
//! `HOWDAH_TEST_TOOLS_BIN` names the folder of `weed`, `age`, `age-keygen` and `zstd`. `HOWDAH_TEST_PG_BIN` and
//! `HOWDAH_TEST_OLD_PG_BIN` name those of the newest and the oldest PostgreSQL.

#![allow(clippy::unwrap_used, reason = "a failure in a test's helper is the test's failure")]

mod backups;
mod clouds;
mod format;
mod harness;
mod planning;
mod postgres;
mod pruning;
mod stores;
mod wal;

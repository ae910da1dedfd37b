//! The repository against real S3 servers, a folder and real PostgreSQL, and against mocks for what those cannot do.
//!
//! `HOWDAH_TEST_TOOLS_BIN` names the folder of `weed`, `age`, `age-keygen` and `zstd`. `HOWDAH_TEST_PG_BIN` and
//! `HOWDAH_TEST_OLD_PG_BIN` name those of the newest and the oldest PostgreSQL, and `HOWDAH_TEST_MINIO_BIN` that
//! of `minio` and `mc`.

#![allow(clippy::unwrap_used, reason = "a failure in a test's helper is the test's failure")]

mod attacks;
mod backups;
mod buckets;
mod clouds;
mod damage;
mod format;
mod harness;
mod pieces;
mod planning;
mod postgres;
mod pruning;
mod stores;
mod tiers;
mod trials;
mod wal;

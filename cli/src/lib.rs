//! `kubectl howdah`.
//!
//! Everything goes through the `kubectl` on the PATH, so every kind of credential and proxy works as it does there.
//! A verb reads a [`snapshot::Snapshot`], decides in a plain function, writes, and then watches snapshots for the result.

mod backup;
pub mod command;
pub mod complete;
mod completion;
mod connect;
mod consent;
mod create;
mod deleted;
pub mod doctor;
mod dump;
mod hibernate;
mod hint;
mod instance;
mod kubectl;
mod lead;
mod load;
mod logs;
mod moment;
mod operator;
pub mod output;
pub mod program;
mod psql;
mod queries;
mod remote;
mod report;
mod repository;
mod restore;
mod slots;
mod snapshot;
pub mod sql;
mod status;
mod subject;
mod wait;

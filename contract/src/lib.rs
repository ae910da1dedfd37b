//! The contract between the operator and the programs in a cluster's pods. It does no I/O.
//!
//! [`settings`] checks a spec and fills in its defaults. [`config`], [`pod`] and [`job`] are what pods are given, and
//! [`report`] is what agents answer.

pub mod backup_settings;
pub mod config;
pub mod flaws;
pub mod job;
pub mod network;
pub mod operator;
pub mod pod;
mod postgres;
pub mod provision;
pub mod replica;
pub mod report;
pub mod repository;
pub mod restore;
pub mod settings;
pub mod tuning;
pub mod uri;
pub mod window;

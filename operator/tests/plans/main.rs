//! The operator's decisions, against objects held in memory. The end-to-end tests run them against Kubernetes.
#![cfg(test)]

mod backups;
mod edits;
mod generated;
mod lifetime;
mod pods;
mod repairs;
mod replacements;
mod requests;
mod restores;
mod secrets;
mod stage;
mod status;
mod volumes;
mod world;

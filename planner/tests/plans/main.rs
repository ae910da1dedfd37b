//! The operator's decisions, against objects held in memory. The end-to-end tests run them against Kubernetes.
#![cfg(test)]

mod annotations;
mod backups;
mod changes;
mod copies;
mod edits;
mod examples;
mod lifetime;
mod live;
mod logins;
mod monitoring;
mod network;
mod pace;
mod placement;
mod platforms;
mod pods;
mod repairs;
mod replacements;
mod replicas;
mod restores;
mod returns;
mod secrets;
mod simulation;
mod sources;
mod space;
mod stage;
mod status;
mod upgrades;
mod volumes;
mod world;

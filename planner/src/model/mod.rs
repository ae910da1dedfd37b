//! Typed facts about one cluster. Nothing here decides anything.
//!
//! A [`snapshot`] is what the operator has read. A [`view`] is a snapshot read against one spec.

pub mod answer;
pub mod bootstrap;
pub mod environment;
pub mod images;
pub mod index;
pub mod instance;
pub mod instances;
pub mod job;
pub mod kind;
pub mod labels;
pub mod leadership;
pub mod naming;
pub mod obstacle;
pub mod platform;
pub mod pvc;
pub mod random;
pub mod reason;
pub mod request;
pub mod routing;
pub mod snapshot;
pub mod storage;
pub mod stored;
pub mod view;

//! Phrases that several messages share.

use std::fmt;

use howdah_crds::names;
use howdah_crds::status::ConditionType;

use crate::decide::final_flush::FlushObstacle;
use crate::model::instance::Instance;
use crate::model::labels::container;
use crate::model::obstacle::Obstacle;

/// It follows an instance's name.
pub fn obstacle(instance: &Instance, obstacle: &Obstacle) -> String {
    match *obstacle {
        Obstacle::Unpulled { container, image } => {
            let source = match container {
                container::POSTGRES => "spec.image",
                container::OLD_POSTGRES => "status.image",
                container::INSTALL | container::AGENT => "the operator's HOWDAH_AGENT_IMAGE",
                _ => "spec.podTemplate",
            };
            format!("cannot pull the image {image}: check {source}, and the pull secrets in spec.podTemplate")
        }
        Obstacle::Refused { container, message } => format!("cannot start its container {container}: {message}"),
        Obstacle::OutOfMemory { container } => format!("has a container {}", short_of_memory(container)),
        Obstacle::Crashing { container } => {
            format!(
                "has a container that keeps failing: see `kubectl logs {} -c {container}`",
                names::pod(&instance.name)
            )
        }
        Obstacle::NoPod(warning) => format!("cannot get a pod (check spec.podTemplate and spec.resources): {warning}"),
        Obstacle::NoVolume(warning) => format!("cannot get a volume (check spec.storage): {warning}"),
    }
}

pub fn short_of_memory(name: &str) -> String {
    let remedy = match name {
        container::POSTGRES | container::OLD_POSTGRES => {
            "raise the memory in spec.resources, or lower work_mem or max_connections"
        }
        _ => "raise its memory in spec.podTemplate",
    };
    format!("{name} that was OOMKilled: {remedy}")
}

pub fn holding_up_flush(obstacle: FlushObstacle) -> String {
    let (what, condition) = match obstacle {
        FlushObstacle::NoPrimary => ("That takes a primary that can commit", ConditionType::Ready),
        FlushObstacle::NotArchiving => ("WAL does not reach the repository", ConditionType::Archiving),
        FlushObstacle::NoBackup => ("No backup reaches the end of the archive", ConditionType::BackedUp),
    };
    format!("{what}: see the cluster's condition {}.", condition.as_str())
}

pub fn with_last_error(why: impl fmt::Display, last_error: Option<&String>) -> String {
    last_error.map_or(why.to_string(), |error| format!("{why} Its last error: {}.", error.trim_end_matches('.')))
}

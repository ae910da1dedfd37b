//! What keeps a pod from starting, where waiting is unlikely to help.

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::instance::{Instance, container_statuses};
use super::labels::container;
use super::pvc::Pvc;

const PULL_ERRORS: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

pub enum Obstacle<'a> {
    Unpulled {
        container: &'a str,
        image: &'a str,
    },
    /// The runtime refuses to make the container, as CRI-O does for an image that has no registry in its name.
    Refused {
        container: &'a str,
        message: &'a str,
    },
    OutOfMemory {
        container: &'a str,
    },
    Crashing {
        container: &'a str,
    },
    /// With Kubernetes' warning.
    NoPod(&'a str),
    NoVolume(&'a str),
}

impl<'a> Obstacle<'a> {
    pub fn of(instance: &'a Instance) -> Option<Self> {
        if instance.answer.is_some() && instance.pod_is_ready() {
            return None;
        }
        let of_container = instance.containers().find_map(|status| Self::of_container(instance.pod.as_ref()?, status));
        if of_container.is_some() || awaits_kubelet(instance) {
            return of_container;
        }
        instance.warning.map(if instance.pod.is_none() { Self::NoPod } else { Self::NoVolume })
    }

    /// For the pod of a Job that pulls an instance's images.
    pub fn of_pull(pod: &'a Pod) -> Option<Self> {
        container_statuses(pod).find_map(|status| {
            let reason = status.state.as_ref()?.waiting.as_ref()?.reason.as_deref()?;
            let is_about_image = PULL_ERRORS.contains(&reason) || reason == "ImageInspectError";
            if is_about_image { Self::of_container(pod, status) } else { None }
        })
    }

    fn of_container(pod: &'a Pod, status: &'a ContainerStatus) -> Option<Self> {
        let (container, waiting) = (status.name.as_str(), status.state.as_ref()?.waiting.as_ref()?);
        Some(match waiting.reason.as_deref()? {
            reason if PULL_ERRORS.contains(&reason) => {
                // After a change in place, a container's status names the image that ran last.
                let wanted = containers(pod.spec.as_ref()?).find(|wanted| wanted.name == container)?;
                Self::Unpulled { container, image: wanted.image.as_ref()? }
            }
            "CreateContainerConfigError" | "ImageInspectError" => {
                Self::Refused { container, message: waiting.message.as_ref()? }
            }
            "CrashLoopBackOff" if oom_kill(status).is_some() => Self::OutOfMemory { container },
            "CrashLoopBackOff" => Self::Crashing { container },
            _ => return None,
        })
    }
}

pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

/// It has its node and its volumes, and no container has started yet.
pub fn awaits_kubelet(instance: &Instance) -> bool {
    let is_bound = instance.pvc.iter().chain(&instance.wal_pvc).all(Pvc::is_provisioned);
    let has_started =
        instance.containers().any(|status| status.container_id.is_some()) || instance.runs(container::AGENT);
    instance.node().is_some() && is_bound && !has_started
}

fn oom_kill(status: &ContainerStatus) -> Option<&Time> {
    let mut endings = status.state.iter().chain(&status.last_state).filter_map(|state| state.terminated.as_ref());
    endings.find(|ending| ending.reason.as_deref() == Some("OOMKilled"))?.finished_at.as_ref()
}

/// The last time that the kernel killed one of the pod's containers, and that one's name.
pub fn last_oom_kill<'a>(instance: &'a Instance) -> Option<(&'a Time, &'a str)> {
    instance.containers().filter_map(|status| Some((oom_kill(status)?, status.name.as_str()))).max()
}

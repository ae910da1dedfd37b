//! What has become of a Job. One that is killed, or never starts, cannot say so itself.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};
use kube_core::ResourceExt;

use super::instance::container_statuses;
use super::kind::{Key, Kind};
use super::labels::{JOB_NAME_LABEL, TASK_LABEL, container, task};
use super::snapshot::Snapshot;

/// How long Kubernetes gets to make a pod and find it a node.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
/// How long it gets to start a pod, or to end one.
pub const PATIENCE: SignedDuration = SignedDuration::from_mins(2);

pub struct Job<'a> {
    snapshot: &'a Snapshot,
    pub key: Key,
    resource: batch::Job,
    /// Oldest first.
    pods: Vec<Pod>,
}

/// Why a Job will never end by itself. Kubernetes replaces a Job's pod only once all its containers have stopped.
#[derive(Clone, Copy)]
pub enum Stuck {
    LostNode,
    Sidecar,
}

/// How a Job ended, for when it has left no verdict of its own.
#[derive(Clone)]
pub struct Ending {
    pub job: String,
    pub cause: EndingCause,
}

#[derive(Clone)]
pub enum EndingCause {
    Stuck(Stuck),
    Deadline,
    PodsDeleted,
    OutOfMemory,
    ExitCode(i32),
    Stopped { pod: String },
}

/// Why a Job's pod does not start.
pub struct Holdup {
    pub job: String,
    pub cause: HoldupCause,
}

pub enum HoldupCause {
    NoPod,
    /// With the scheduler's message.
    Unscheduled(String),
    Unpulled {
        image: String,
    },
    Pending {
        pod: String,
    },
}

impl<'a> Job<'a> {
    pub fn find(snapshot: &'a Snapshot, key: &Key) -> Option<Self> {
        let resource = snapshot.own(key)?.parse()?;
        let pods = snapshot.all_own(Kind::Pod).filter(|(_, pod)| pod.label(JOB_NAME_LABEL) == Some(&key.name));
        let mut pods: Vec<Pod> = pods.filter_map(|(_, pod)| pod.parse()).collect();
        pods.sort_by_key(|pod| pod.metadata.creation_timestamp.clone());
        Some(Self { snapshot, key: key.clone(), resource, pods })
    }

    /// Those that Howdah or its CronJobs made for backups and restores.
    pub fn all(snapshot: &'a Snapshot) -> impl Iterator<Item = Self> {
        let jobs = snapshot.all_own(Kind::Job).filter_map(|(key, _)| Self::find(snapshot, key));
        jobs.filter(|job| job.label(TASK_LABEL).is_some_and(|label| label != task::PULL))
    }

    /// The newest.
    pub fn pod(&self) -> Option<&Pod> {
        self.pods.last()
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.resource.labels().get(name).map(String::as_str)
    }

    pub fn is_drill(&self) -> bool {
        self.label(TASK_LABEL) == Some(task::VERIFY)
    }

    pub fn created(&self) -> Timestamp {
        self.resource.creation_timestamp().map_or(self.snapshot.now, |time| time.0)
    }

    pub fn age(&self) -> SignedDuration {
        self.snapshot.now.duration_since(self.created())
    }

    fn reason_for(&self, kinds: &[&str]) -> Option<&str> {
        let mut conditions = self.resource.status.as_ref()?.conditions.iter().flatten();
        let condition =
            conditions.find(|condition| kinds.contains(&condition.type_.as_str()) && condition.status == "True")?;
        Some(condition.reason.as_deref().unwrap_or_default())
    }

    pub fn succeeded(&self) -> bool {
        let exited_well = |pod| exit(pod).is_some_and(|exit| exit.exit_code == 0);
        self.reason_for(&["Complete"]).is_some() || self.stuck().is_some() && self.pods.iter().any(exited_well)
    }

    pub fn stuck(&self) -> Option<Stuck> {
        let since = |time: &Option<_>| self.snapshot.since(time.as_ref());
        self.pods.iter().filter(|pod| !pod_has_ended(pod)).find_map(|pod| {
            if since(&pod.metadata.deletion_timestamp) >= PATIENCE {
                Some(Stuck::LostNode)
            } else {
                (since(&exit(pod)?.finished_at) >= PATIENCE).then_some(Stuck::Sidecar)
            }
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    pub fn ending(&self) -> Option<Ending> {
        let cause = match (self.reason_for(&["Failed", "FailureTarget", "Complete"]), self.pod()) {
            (None, _) => EndingCause::Stuck(self.stuck()?),
            (Some("DeadlineExceeded"), _) => EndingCause::Deadline,
            (Some(_), None) => EndingCause::PodsDeleted,
            (Some(_), Some(pod)) => match exit(pod) {
                Some(exit) if exit.reason.as_deref() == Some("OOMKilled") => EndingCause::OutOfMemory,
                Some(exit) => EndingCause::ExitCode(exit.exit_code),
                None => EndingCause::Stopped { pod: pod.name_any() },
            },
        };
        Some(Ending { job: self.key.name.clone(), cause })
    }

    pub fn holdup(&self) -> Option<Holdup> {
        if self.has_ended() || self.age() < GRACE {
            return None;
        }
        let failures = self.resource.status.as_ref().and_then(|status| status.failed).unwrap_or(0);
        let cause = match self.pod() {
            Some(pod) => self.holdup_of(pod)?,
            None => (failures == 0).then_some(HoldupCause::NoPod)?,
        };
        Some(Holdup { job: self.key.name.clone(), cause })
    }

    fn holdup_of(&self, pod: &Pod) -> Option<HoldupCause> {
        let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
        let unscheduled = conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
        let unpulled = container_statuses(pod).find(|container| {
            let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_ref());
            waiting.is_some_and(|reason| reason.contains("Image"))
        });
        if pod_phase(pod) != "Pending" {
            None
        } else if let Some(condition) = unscheduled {
            condition.message.clone().map(HoldupCause::Unscheduled)
        } else if let Some(container) = unpulled {
            Some(HoldupCause::Unpulled { image: container.image.clone() })
        } else {
            let is_late = self.snapshot.since(pod.metadata.creation_timestamp.as_ref()) >= PATIENCE;
            is_late.then(|| HoldupCause::Pending { pod: pod.name_any() })
        }
    }
}

pub fn pod_phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn pod_has_ended(pod: &Pod) -> bool {
    matches!(pod_phase(pod), "Succeeded" | "Failed")
}

fn exit(pod: &Pod) -> Option<&ContainerStateTerminated> {
    container_statuses(pod).find(|status| status.name == container::JOB)?.state.as_ref()?.terminated.as_ref()
}

impl fmt::Display for Stuck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LostNode => "lost its pod's node",
            Self::Sidecar => "ended, but a sidecar kept its pod running",
        })
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = &self.job;
        write!(f, "The Job {job} ")?;
        match &self.cause {
            EndingCause::Stuck(why) => write!(f, "{why}."),
            EndingCause::Deadline => write!(f, "ran out of time."),
            EndingCause::PodsDeleted => write!(f, "ended, and its pods were deleted."),
            EndingCause::OutOfMemory => {
                write!(f, "ran out of memory: raise the limit of the container job in spec.backup.podTemplate.")
            }
            EndingCause::ExitCode(code) => write!(f, "ended with the exit code {code}: see `kubectl logs job/{job}`."),
            EndingCause::Stopped { pod } => write!(f, "was stopped: see `kubectl describe pod {pod}`."),
        }
    }
}

impl fmt::Display for Holdup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = &self.job;
        write!(f, "The Job {job} ")?;
        match &self.cause {
            HoldupCause::NoPod => write!(f, "gets no pod: see `kubectl describe job {job}`."),
            HoldupCause::Unscheduled(why) => write!(f, "cannot be scheduled: {}.", why.trim_end_matches('.')),
            HoldupCause::Unpulled { image } => {
                write!(f, "cannot pull the image {image}: check the pull secrets in spec.podTemplate.")
            }
            HoldupCause::Pending { pod } => write!(f, "does not start: see `kubectl describe pod {pod}`."),
        }
    }
}

//! What a status says of a write that hung or met an error.

use howdah_planner::decide::stall::{Stall, StallReason};
use howdah_planner::model::kind::Key;

use super::api::Error;

const WEBHOOK: &str = "failed calling webhook ";

pub struct Failure {
    pub key: Key,
    error: String,
}

impl Failure {
    pub fn new(key: &Key, error: &Error) -> Self {
        Self { key: key.clone(), error: error.to_string() }
    }

    /// For a dead letter, which no change of its status wakes.
    pub fn stall(&self) -> Stall {
        StallReason::KeepsFailing.because(format!("The last error: {}", self.error))
    }

    /// An error may hold a port or the time. A status that followed it would wake the cluster again at once, for good.
    pub fn summary(&self) -> String {
        let cause = self.webhook().map(|name| format!(": {WEBHOOK}{name}")).unwrap_or_default();
        format!("Kubernetes cannot write {}{cause}. The operator tries again, and its log has the error.", self.key)
    }

    /// A broken webhook stays so until somebody fixes it. Other errors mostly pass.
    pub fn is_lasting(&self) -> bool {
        self.webhook().is_some()
    }

    fn webhook(&self) -> Option<&str> {
        Some(self.error.split_once(WEBHOOK)?.1.split_once(':')?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_planner::model::kind::Kind;

    #[test]
    fn a_summary_names_the_webhook_and_nothing_that_varies() {
        let key = Kind::Job.named("nightly");
        let reset = |port: u16| {
            let call = "Internal error occurred: failed calling webhook \"jobs.k8s.example\": failed to call webhook";
            Failure { key: key.clone(), error: format!("{call}: read tcp 10.0.0.1:{port}: connection reset by peer") }
        };
        assert_eq!(reset(50_001).summary(), reset(50_002).summary());
        assert!(reset(1).is_lasting() && reset(1).summary().contains("failed calling webhook \"jobs.k8s.example\". "));
        let hung = Failure::new(&key, &Error::Timeout);
        assert!(!hung.is_lasting() && hung.summary().contains("nightly. The operator tries again"));
    }
}

//! Which replica of the operator works, by the rules of a Kubernetes Lease.
//!
//! Every write of the operator's is conditional, so this only saves work, and no cluster's safety rests on it. A holder
//! counts as gone once its Lease has not changed for a while on this replica's own clock, so clocks need not agree.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};

pub const LEASE: &str = "howdah";
/// How long others wait for a silent leader.
const TERM_SECONDS: u8 = 15;
/// A leader stops once it has not renewed for this long, well before another may start.
pub const TENURE: Duration = Duration::from_secs(10);
pub const RENEWAL: Duration = Duration::from_secs(4);

pub struct Candidate {
    identity: String,
    /// The Lease as it was last seen, and since when it has been so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Candidate {
    pub fn new(identity: String) -> Self {
        Self { identity, seen: None }
    }

    /// What to write in order to lead, or to go on leading. None while another leads.
    pub fn acquire(&mut self, stored: Option<Lease>, now: Instant, time: Timestamp) -> Option<Lease> {
        let named = ObjectMeta { name: Some(LEASE.to_owned()), ..ObjectMeta::default() };
        let mut lease = stored.unwrap_or(Lease { metadata: named, spec: None });
        let is_held = self.holds(&lease);
        let spec = lease.spec.get_or_insert_default();
        let since = self.seen.take().filter(|(seen, _)| seen == spec).map_or(now, |(_, since)| since);
        self.seen = Some((spec.clone(), since));
        if !is_held {
            let term =
                spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(TERM_SECONDS.into());
            let is_taken = spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty());
            if is_taken && now - since < Duration::from_secs(term) {
                return None;
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(MicroTime(time));
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.lease_duration_seconds, spec.renew_time) = (Some(TERM_SECONDS.into()), Some(MicroTime(time)));
        Some(lease)
    }

    /// What to write so that another can lead at once. None unless this replica holds the Lease.
    pub fn release(&self, mut lease: Lease) -> Option<Lease> {
        let is_held = self.holds(&lease);
        if !is_held {
            return None;
        }
        lease.spec.as_mut()?.holder_identity = None;
        Some(lease)
    }

    fn holds(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()) == Some(&self.identity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn acquire(candidate: &mut Candidate, stored: &Lease, start: Instant, seconds: u8) -> Option<Lease> {
        // The two replicas' clocks are decades apart.
        let time = Timestamp::from_second(if candidate.identity == "a" { 0 } else { 1 << 30 } + i64::from(seconds));
        candidate.acquire(Some(stored.clone()), start + Duration::from_secs(seconds.into()), time.unwrap())
    }

    fn first_term() -> (Candidate, Candidate, Lease, Instant) {
        let (mut a, start) = (Candidate::new("a".into()), Instant::now());
        let lease = a.acquire(None, start, Timestamp::UNIX_EPOCH).unwrap();
        (a, Candidate::new("b".into()), lease, start)
    }

    #[test]
    fn another_takes_over_a_whole_term_after_it_saw_the_last_renewal() {
        let (mut a, mut b, lease, start) = first_term();
        assert_eq!(acquire(&mut b, &lease, start, 1), None);
        let lease = acquire(&mut a, &lease, start, 9).unwrap();
        assert_eq!([10, 24].map(|seconds| acquire(&mut b, &lease, start, seconds)), [None, None]);
        let lease = acquire(&mut b, &lease, start, 25).unwrap();
        assert!(b.holds(&lease) && lease.spec.as_ref().unwrap().lease_transitions == Some(1));
        assert_eq!(acquire(&mut a, &lease, start, 26), None);
    }

    #[test]
    fn a_released_lease_is_free_and_a_restarted_holder_carries_on() {
        let (a, mut b, lease, start) = first_term();
        let resumed = acquire(&mut Candidate::new("a".into()), &lease, start, 1).unwrap();
        assert_eq!(resumed.spec.unwrap().lease_transitions, Some(0));
        assert_eq!(b.release(lease.clone()), None);
        assert!(acquire(&mut b, &a.release(lease).unwrap(), start, 1).is_some());
    }
}

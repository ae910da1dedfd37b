//! How much memory one process of the server may take.
//!
//! On cgroup v2 the kernel kills every process of a container that passes its limit. A process that is refused an
//! allocation first only fails its query.

use std::collections::BTreeMap;

use howdah_contract::tuning::{Allowance, tuned};

const MIB: u64 = 1 << 20;
/// For what a process has besides its work: its caches, and its libraries' data.
const OVERHEAD: u64 = 64 * MIB;

/// None where the container has no limit. `given` has the spec's parameters.
pub fn process_bytes(allowance: Allowance, given: &BTreeMap<String, String>) -> Option<u64> {
    let limit = allowance.memory_limit_bytes?;
    let tuned = tuned(allowance, 0, given);
    let setting = |name: &str, unit| {
        let text = given.get(name).or(tuned.iter().find(|tuned| tuned.name == name).map(|tuned| &tuned.value));
        text.and_then(|text| bytes(text, unit)).unwrap_or(0)
    };
    let shared = if allowance.huge_page_bytes.is_some() { 0 } else { setting("shared_buffers", 8 << 10) };
    // Before PostgreSQL 17, a vacuum allocates all that it may at once, and would otherwise never run.
    let vacuum = setting("maintenance_work_mem", 1 << 10).max(setting("autovacuum_work_mem", 1 << 10));
    let others = (limit / 8).max(OVERHEAD);
    Some(limit.saturating_sub(shared).saturating_sub(others).max(vacuum.saturating_add(OVERHEAD)))
}

/// `unit` is that of a bare number.
fn bytes(text: &str, unit: u64) -> Option<u64> {
    let text = text.trim();
    let (number, name) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let scale =
        ["B", "kB", "MB", "GB", "TB"].iter().position(|suffix| *suffix == name).map_or(unit, |power| 1 << (10 * power));
    Some((number.trim().parse::<f64>().ok()? * scale as f64) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_gets_what_the_buffers_and_the_others_leave_and_a_vacuum_always_fits() {
        let pod = Allowance { memory_bytes: Some(1 << 30), memory_limit_bytes: Some(1 << 30), ..Allowance::default() };
        for (allowance, (name, value), mebibytes) in [
            (pod, ("jit", "off"), Some(640)),
            (pod, ("shared_buffers", "0.5 GB"), Some(384)),
            (pod, ("shared_buffers", "65536"), Some(384)),
            (pod, ("maintenance_work_mem", "1GB"), Some(1088)),
            (pod, ("autovacuum_work_mem", "-1"), Some(640)),
            (Allowance { huge_page_bytes: Some(1 << 30), ..pod }, ("jit", "off"), Some(896)),
            (Allowance { memory_limit_bytes: None, ..pod }, ("jit", "off"), None),
        ] {
            let given = [(name.to_owned(), value.to_owned())].into();
            assert_eq!(process_bytes(allowance, &given).map(|bytes| bytes / MIB), mebibytes, "{name} = {value}");
        }
    }
}

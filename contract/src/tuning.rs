//! The parameters that Howdah derives from an instance's size. Those of `spec.postgres.parameters` win.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// The same on every instance, since a standby may have no fewer than its primary.
pub const WORKER_PROCESSES: u32 = 32;
/// Left for logical replication and extensions.
const OTHER_WORKERS: u64 = 8;

/// What a pod gives PostgreSQL: each resource's limit, or else its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Allowance {
    pub memory_bytes: Option<u64>,
    pub huge_page_bytes: Option<u64>,
    pub millicores: Option<u64>,
    /// Otherwise PostgreSQL may use idle cores too.
    pub cpu_is_limited: bool,
    /// The kernel kills the container once it uses more.
    pub memory_limit_bytes: Option<u64>,
    /// The spec does not say how much memory there is.
    pub memory_is_assumed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Memory,
    HugePages,
    Cpu,
    Volume,
    /// The same in every cluster.
    Fixed,
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory => "tuned from memory",
            Self::HugePages => "tuned from huge pages",
            Self::Cpu => "tuned from CPU",
            Self::Volume => "tuned from the volume's size",
            Self::Fixed => "Howdah's default",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuned {
    pub name: &'static str,
    pub value: String,
    pub basis: Basis,
}

/// `volume_bytes` is what the limits on WAL are shares of, and `given` has the spec's parameters.
pub fn tuned(allowance: Allowance, volume_bytes: u64, given: &BTreeMap<String, String>) -> Vec<Tuned> {
    let connections = given.get("max_connections").and_then(|text| text.trim().parse().ok()).unwrap_or(100);
    let buffers = |bytes| [("shared_buffers", share(bytes, 4, 8, 1 << 22))];
    // The rest of the shared memory must fit too.
    let in_pages = allowance.huge_page_bytes.map(|bytes| buffers(bytes.saturating_mul(3)));
    let in_memory = if in_pages.is_none() { allowance.memory_bytes.map(buffers) } else { None };
    let mut all = Vec::new();
    let mut add = |basis, values: Vec<(&'static str, String)>| {
        all.extend(values.into_iter().map(|(name, value)| Tuned { name, value, basis }));
    };
    add(Basis::HugePages, in_pages.into_iter().flatten().collect());
    add(Basis::Memory, in_memory.into_iter().flatten().collect());
    let of_memory = |bytes| of_memory(bytes, connections, allowance.memory_is_assumed);
    add(Basis::Memory, allowance.memory_bytes.map(of_memory).unwrap_or_default());
    add(
        Basis::Cpu,
        allowance.millicores.map(|millicores| of_cpu(millicores / 1000, allowance.cpu_is_limited)).unwrap_or_default(),
    );
    add(Basis::Volume, of_volume(volume_bytes));
    add(Basis::Fixed, fixed());
    all.retain(|tuned| !given.contains_key(tuned.name));
    all
}

/// What one process may spill: as much as is free on a data volume of this size when `DiskLow` warns.
pub fn temporary_files(volume_bytes: u64) -> [Tuned; 1] {
    [Tuned { name: "temp_file_limit", value: share(volume_bytes, 5, 32, 1 << 20), basis: Basis::Volume }]
}

/// Between `least` and `most` MiB.
fn share(bytes: u64, divisor: u64, least: u64, most: u64) -> String {
    format!("{}MB", (bytes / MIB / divisor).clamp(least, most))
}

fn of_memory(bytes: u64, connections: u64, is_assumed: bool) -> Vec<(&'static str, String)> {
    // A guess is no reason to go below PostgreSQL's defaults.
    let (sort, maintenance) = if is_assumed { (4, 64) } else { (1, 4) };
    vec![
        ("effective_cache_size", share(bytes.saturating_mul(3), 4, 16, 1 << 23)),
        // What the buffers leave, were every connection to run three sorts at once.
        ("work_mem", share(bytes, connections.clamp(1, 1 << 20) * 4, sort, 256)),
        ("maintenance_work_mem", share(bytes, 16, maintenance, 2048)),
        ("autovacuum_work_mem", share(bytes, 32, maintenance / 2, 1024)),
    ]
}

fn of_cpu(cores: u64, is_limited: bool) -> Vec<(&'static str, String)> {
    // With idle cores to borrow, there is no reason to go below PostgreSQL's defaults.
    let (each, together) = if is_limited { (0, 1) } else { (2, 8) };
    let counts = [
        ("max_parallel_workers", cores.clamp(together, u64::from(WORKER_PROCESSES) - OTHER_WORKERS)),
        ("max_parallel_workers_per_gather", (cores / 2).clamp(each, 4)),
        ("max_parallel_maintenance_workers", (cores / 2).clamp(each, 4)),
        ("autovacuum_max_workers", (cores / 2).clamp(3, 8)),
        // All workers share it.
        ("autovacuum_vacuum_cost_limit", cores.clamp(2, 10) * 200),
    ];
    counts.map(|(name, count)| (name, count.to_string())).into()
}

fn of_volume(bytes: u64) -> Vec<(&'static str, String)> {
    vec![
        ("min_wal_size", share(bytes, 64, 32, 1024)),
        ("max_wal_size", share(bytes, 8, 32, 4096)),
        // Standbys have no slots for each other, so this is what a new primary can offer to those behind it.
        ("wal_keep_size", share(bytes, 16, 32, 4096)),
        // A clone ends two segments, so the least lets a new standby wait out three more.
        ("max_slot_wal_keep_size", share(bytes, 4, 112, 1 << 20)),
    ]
}

fn fixed() -> Vec<(&'static str, String)> {
    let values = [
        ("checkpoint_timeout", "15min"),
        ("random_page_cost", "1.1"),
        ("effective_io_concurrency", "16"),
        ("autovacuum_vacuum_scale_factor", "0.05"),
        ("autovacuum_vacuum_insert_scale_factor", "0.05"),
        ("autovacuum_analyze_scale_factor", "0.05"),
        ("track_io_timing", "on"),
        ("log_lock_waits", "on"),
        ("log_min_duration_statement", "1s"),
        // The values that an application binds are its users' data.
        ("log_parameter_max_length", "0"),
        ("max_wal_senders", "32"),
        ("max_replication_slots", "32"),
        ("wal_receiver_timeout", "10s"),
        ("tcp_keepalives_idle", "60"),
        ("tcp_keepalives_interval", "10"),
    ];
    let workers = ("max_worker_processes", WORKER_PROCESSES.to_string());
    values.into_iter().map(|(name, value)| (name, value.to_owned())).chain([workers]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn values(allowance: Allowance, given: &[(&str, &str)]) -> BTreeMap<&'static str, String> {
        let given = given.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        tuned(allowance, 100 << 30, &given).into_iter().map(|tuned| (tuned.name, tuned.value)).collect()
    }

    #[test]
    fn values_follow_the_allowance_and_give_way_to_the_spec() {
        let pod = Allowance { memory_bytes: Some(8 << 30), millicores: Some(4000), ..Allowance::default() };
        let limited = Allowance { millicores: Some(500), cpu_is_limited: true, ..pod };
        let cases = [
            (pod, &[][..], "shared_buffers", Some("2048MB")),
            (pod, &[], "work_mem", Some("20MB")),
            (Allowance { memory_bytes: Some(512 << 20), memory_is_assumed: true, ..pod }, &[], "work_mem", Some("4MB")),
            (pod, &[("max_connections", "400")], "work_mem", Some("5MB")),
            (pod, &[("shared_buffers", "1GB")], "shared_buffers", None),
            (Allowance { huge_page_bytes: Some(1 << 30), ..pod }, &[], "shared_buffers", Some("768MB")),
            (pod, &[], "max_parallel_workers", Some("8")),
            (limited, &[], "max_parallel_workers_per_gather", Some("0")),
            (Allowance::default(), &[], "shared_buffers", None),
            (Allowance::default(), &[], "max_wal_size", Some("4096MB")),
        ];
        for (allowance, given, name, expected) in cases {
            assert_eq!(values(allowance, given).get(name).map(String::as_str), expected, "{name} of {allowance:?}");
        }
    }

    proptest! {
        #[test]
        fn buffers_vacuum_and_a_sort_for_each_connection_fit_in_the_pod(mib in 256u64..1 << 22, cores in 0u64..512) {
            let allowance = Allowance { memory_bytes: Some(mib << 20), millicores: Some(cores * 1000), ..Allowance::default() };
            let values = values(allowance, &[]);
            let of = |name| values[name].trim_end_matches("MB").parse::<u64>().unwrap();
            let vacuums = of("autovacuum_max_workers") * of("autovacuum_work_mem");
            prop_assert!(of("shared_buffers") + vacuums + of("maintenance_work_mem") + 100 * of("work_mem") <= mib);
        }
    }
}

//! The output plugins that logical slots may have, in the releases of PostgreSQL that keep a list of them.

use std::collections::BTreeSet;

use howdah_contract::config::AgentConfig;

use super::conf;

pub const PARAMETER: &str = "output_plugin_libraries";
/// PostgreSQL's own two, and those with which consumers such as Debezium make their slots themselves.
const USUAL: [&str; 4] = ["pgoutput", "test_decoding", "wal2json", "decoderbufs"];

/// For `postgresql.conf`. It is empty if the spec has a list of its own.
pub fn line(config: &AgentConfig) -> String {
    if config.tuning.parameters.contains_key(PARAMETER) {
        return String::new();
    }
    let slots = config.provision.present_databases().flat_map(|database| &database.slots).filter(|slot| !slot.absent);
    let plugins: BTreeSet<&str> = slots.map(|slot| slot.plugin.as_str()).chain(USUAL).collect();
    let quoted: Vec<String> = plugins.into_iter().map(postgres_protocol::escape::escape_identifier).collect();
    conf::line(PARAMETER, quoted.join(", "))
}

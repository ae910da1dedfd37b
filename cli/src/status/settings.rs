//! Each of PostgreSQL's settings, and where its value came from.
//!
//! The server names the line that set it, and the agent writes the basis of a tuned value at the end of that line. So
//! what is shown is what is in force, whichever release of Howdah tuned it.

use anyhow::Result;
use howdah_contract::pod::RUN_DIR;
use serde::{Deserialize, Serialize};

use crate::output::table;
use crate::snapshot::Snapshot;
use crate::sql::Server;

const QUERY: &str = "
    SELECT json_agg(json_build_object(
        'name', name, 'pendingRestart', pending_restart, 'source', source,
        -- On a Unix socket, the settings of TCP read as 0.
        'value', CASE WHEN name ~ '^tcp_' THEN reset_val || coalesce(unit, '') ELSE current_setting(name) END,
        'file', coalesce(sourcefile, ''),
        'line', coalesce(split_part(pg_read_file(sourcefile, 0, 16 << 20, true), E'\\n', sourceline), '')
    ) ORDER BY lower(name)) FROM pg_settings";
const POSTGRES: &str = "PostgreSQL's default";
const LONGEST_VALUE: usize = 48;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Which {
    Changed,
    All,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setting {
    pub name: String,
    pub value: String,
    #[serde(default)]
    origin: String,
    pending_restart: bool,
}

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    setting: Setting,
    source: String,
    file: String,
    line: String,
}

pub async fn read(server: &Server, snapshot: &Snapshot, which: Which) -> Result<Vec<Setting>> {
    let rows: Vec<Row> = server.ask_plainly(QUERY).await?;
    let explained = |row: Row| {
        let is_given =
            snapshot.spec.postgres.parameters.keys().any(|name| name.trim().eq_ignore_ascii_case(&row.setting.name));
        Some(Setting { origin: origin(&row, is_given)?.to_owned(), ..row.setting })
    };
    Ok(rows
        .into_iter()
        .filter_map(explained)
        .filter(|setting| which == Which::All || setting.origin != POSTGRES)
        .collect())
}

/// None for what only this session has.
fn origin(row: &Row, is_given: bool) -> Option<&str> {
    // A value that awaits a restart keeps the number of a line in a file that has been rewritten since.
    let is_own_line = row.line.split(' ').next() == Some(&row.setting.name);
    Some(match row.source.as_str() {
        "client" | "session" => return None,
        "default" | "override" | "environment variable" => POSTGRES,
        "command line" => "set by Howdah",
        "configuration file" if row.file.ends_with("postgresql.auto.conf") => "ALTER SYSTEM",
        "configuration file" if !row.file.starts_with(RUN_DIR) => "initdb",
        "configuration file" => match row.line.rsplit_once("' # ").filter(|_| is_own_line && !row.line.ends_with('\''))
        {
            Some((_, basis)) => basis,
            None if is_given => "spec.postgres.parameters",
            None => "set by Howdah",
        },
        _ => "ALTER ROLE or ALTER DATABASE",
    })
}

pub fn text(settings: &[Setting]) -> String {
    let row = |setting: &Setting| {
        let value = setting.value.replace(char::is_control, " ");
        let cut = if value.chars().count() > LONGEST_VALUE { "..." } else { "" };
        let pending = if setting.pending_restart { " (a change awaits a restart)" } else { "" };
        [setting.name.clone(), format!("{value:.LONGEST_VALUE$}{cut}"), format!("{}{pending}", setting.origin)]
    };
    table(["NAME", "VALUE", "FROM"], settings.iter().map(row))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_that_set_a_value_tells_its_origin() {
        let (file, own) = ("configuration file", "/run/howdah/postgresql.conf");
        let cases = [
            (file, own, "work_mem = '4MB' # tuned from memory", false, Some("tuned from memory")),
            (file, own, "work_mem = 'a\\' # b'", true, Some("spec.postgres.parameters")),
            (file, own, "work_mem = '1MB'", false, Some("set by Howdah")),
            (file, own, "jit = 'on' # tuned from CPU", true, Some("spec.postgres.parameters")),
            (file, "/var/lib/howdah/pgdata/postgresql.conf", "timezone = 'UTC' # x", false, Some("initdb")),
            (file, "/var/lib/howdah/pgdata/postgresql.auto.conf", "jit = 'on'", true, Some("ALTER SYSTEM")),
            ("default", "", "", false, Some(POSTGRES)),
            ("client", "", "", false, None),
        ];
        for (source, file, line, is_given, expected) in cases {
            let setting =
                Setting { name: "work_mem".into(), value: "".into(), origin: "".into(), pending_restart: false };
            let row = Row { setting, source: source.into(), file: file.into(), line: line.into() };
            assert_eq!(origin(&row, is_given), expected, "{line}");
        }
    }
}

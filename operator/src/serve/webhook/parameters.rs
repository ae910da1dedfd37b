//! Which parameters PostgreSQL has. An image may know more, so only a name that looks like a slip is refused.

use howdah_crds::image::MAJORS;

const KNOWN: &str = include_str!("parameters.txt");

#[derive(Debug, PartialEq, Eq)]
pub enum Doubt {
    /// It is all but this one.
    Slip(&'static str),
    /// It is of these major versions alone.
    OtherVersions(u32, u32),
    Unknown,
}

fn known() -> impl Iterator<Item = (&'static str, u32, u32)> {
    KNOWN.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut words = line.split(' ');
        let (name, mut major) = (words.next()?, || words.next()?.parse().ok());
        Some((name, major().unwrap_or(*MAJORS.start()), major().unwrap_or(*MAJORS.end())))
    })
}

/// `name` is in lower case. One with a dot belongs to an extension or an application.
pub fn doubt(name: &str, major: Option<u32>) -> Option<Doubt> {
    if name.contains('.') {
        return None;
    } else if let Some((_, first, last)) = known().find(|(known, ..)| *known == name) {
        return major.filter(|major| !(first..=last).contains(major)).map(|_| Doubt::OtherVersions(first, last));
    }
    let nearest = known().map(|(known, ..)| (strsim::osa_distance(name, known), known)).min();
    let slip = nearest.filter(|(distance, _)| *distance <= (name.len() / 4).clamp(1, 3));
    Some(slip.map_or(Doubt::Unknown, |(_, known)| Doubt::Slip(known)))
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_slip_is_told_from_a_parameter_of_another_version_or_server() {
        for (name, major, expected) in [
            ("work_mem", Some(14), None),
            ("cron.database_name", None, None),
            ("io_method", None, None),
            ("io_method", Some(17), Some(Doubt::OtherVersions(18, 18))),
            ("max_conections", None, Some(Doubt::Slip("max_connections"))),
            ("shared_buffer", None, Some(Doubt::Slip("shared_buffers"))),
            ("work_memory", None, Some(Doubt::Unknown)),
            ("wrok_mem", None, Some(Doubt::Slip("work_mem"))),
            ("maxconnections", None, Some(Doubt::Slip("max_connections"))),
            ("edb_redwood_date", None, Some(Doubt::Unknown)),
        ] {
            assert_eq!(doubt(name, major), expected, "{name}");
        }
    }

    #[test]
    #[ignore = "needs PostgreSQL: run ./dev test unit"]
    fn the_oldest_and_the_newest_server_have_no_parameter_that_the_list_lacks() {
        for (variable, major) in [("HOWDAH_TEST_OLD_PG_BIN", MAJORS.start()), ("HOWDAH_TEST_PG_BIN", MAJORS.end())] {
            let bin = std::env::var_os(variable).expect("run ./dev test unit, which installs PostgreSQL");
            let output = Command::new(Path::new(&bin).join("postgres")).arg("--describe-config").output().unwrap();
            let table = String::from_utf8(output.stdout).unwrap().to_lowercase();
            let names: Vec<_> = table.lines().filter_map(|row| Some(row.split_once('\t')?.0)).collect();
            assert!(names.len() > 250, "{table}");
            names.iter().for_each(|name| assert_eq!(doubt(name, Some(*major)), None, "{name} of {major}"));
        }
    }
}

//! The lines of `pg_hba.conf` for poolers. These apply the user's rules to their clients' own addresses, so the rules
//! must not meet a pooler's address as well.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::Result;

use super::conf;
use crate::{Layout, files};

/// No rule of the user's starts with a blank.
const HEADING: &str = " # Poolers\n";
const START: &str = " hostssl all,replication all ";

fn is_added(line: &str) -> bool {
    line == HEADING || line.starts_with(START)
}

fn block(poolers: &BTreeSet<IpAddr>) -> String {
    let line = |ip: &IpAddr| {
        format!("{START}{ip}/{} scram-sha-256 clientcert=verify-ca\n", if ip.is_ipv4() { 32 } else { 128 })
    };
    HEADING.to_owned() + &poolers.iter().map(line).collect::<String>()
}

/// A file that lacks the user's rules keeps clients out, whatever its reason, and so keeps poolers out too.
pub fn added(text: &str, rules: &[String], poolers: &BTreeSet<IpAddr>) -> String {
    let (mut lines, block) = (Vec::from_iter(text.split_inclusive('\n')), block(poolers));
    let first = conf::FIRST_USER_RULE - 1;
    if rules.first().zip(lines.get(first)).is_some_and(|(rule, line)| line.trim_end() == rule.trim_end()) {
        lines.insert(first, &block);
    }
    lines.concat()
}

/// Puts the poolers' lines in the place of the earlier ones. A file that has none needs none.
pub fn renewed(text: &str, poolers: &BTreeSet<IpAddr>) -> String {
    let kept: String = text.split_inclusive('\n').filter(|line| !line.starts_with(START)).collect();
    kept.replacen(HEADING, &block(poolers), 1)
}

pub fn listed(text: &str) -> BTreeSet<IpAddr> {
    text.lines().filter_map(|line| line.strip_prefix(START)?.split_once('/')?.0.parse().ok()).collect()
}

pub fn read(layout: &Layout) -> Result<String> {
    Ok(String::from_utf8(files::read(&layout.hba_conf())?.unwrap_or_default())?)
}

/// By how many lines the user's rules come after [`conf::FIRST_USER_RULE`].
pub fn shift(layout: &Layout) -> Result<usize> {
    Ok(read(layout)?.split_inclusive('\n').filter(|line| is_added(line)).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_access_is_closed_to_poolers() {
        let (own, rules) = ("own\n".repeat(conf::FIRST_USER_RULE - 1), ["rule".to_owned()]);
        let poolers = [[10, 0, 0, 1].into()].into();
        assert_eq!(added(&own, &rules, &poolers), own);
        assert_eq!(added(&format!("{own}rule\n"), &rules, &poolers), format!("{own}{}rule\n", block(&poolers)));
    }

    #[test]
    fn only_the_poolers_lines_change() {
        let (one, two) = ([[10, 0, 0, 1].into()].into(), [[10, 0, 0, 2].into(), "fd00::2".parse().unwrap()].into());
        let file = |poolers| format!("own\n{}hostssl all,replication all 10.0.0.9/32 md5\n", block(poolers));
        assert_eq!(renewed(&file(&one), &two), file(&two));
        assert_eq!(listed(&file(&two)), two);
        assert_eq!(renewed("own\n", &two), "own\n");
    }
}

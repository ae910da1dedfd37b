//! What a load has done.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::rewrite::Rewriter;
use crate::output::listed;
use crate::sql::ident;

const MOST_NAMED: usize = 12;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    cluster: String,
    databases: Vec<Database>,
    roles_created: BTreeSet<String>,
    roles_without_login: BTreeSet<String>,
    roles_unchanged: BTreeSet<String>,
    roles_with_md5: BTreeSet<String>,
    left_out: Vec<String>,
    /// Databases that were written to while their replacements were loaded.
    pub set_aside: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Database {
    name: String,
    name_in_dump: Option<String>,
    owner: String,
    owner_has_all_rights: bool,
    /// Roles that existed and own something in it, and of which its owner is no member.
    other_owners: Vec<String>,
}

impl Summary {
    pub fn new(cluster: &str, done: &Rewriter) -> Self {
        let databases = done.wanted().map(|draft| {
            let (owner, adopts) =
                (draft.tenancy.owner.clone(), done.adopting().any(|other| other.number == draft.number));
            let is_apart =
                |role: &&String| adopts && !done.catalog.memberships.contains(&((*role).clone(), owner.clone()));
            let other_owners: Vec<String> =
                draft.tenancy.other_owners.iter().filter(|other| **other != owner).filter(is_apart).cloned().collect();
            let owner_has_all_rights = adopts && other_owners.is_empty();
            Database {
                name: draft.name.clone(),
                name_in_dump: draft.source.clone(),
                owner,
                owner_has_all_rights,
                other_owners,
            }
        });
        Self {
            cluster: cluster.to_owned(),
            databases: databases.collect(),
            roles_created: done.roles.defined.clone(),
            roles_without_login: done.roles.invented.clone(),
            roles_unchanged: done.roles.unchanged.clone(),
            roles_with_md5: done.roles.with_md5.clone(),
            left_out: done
                .omissions
                .made
                .iter()
                .map(|(kind, name)| format!("the {} {name}", kind.to_lowercase()))
                .collect(),
            set_aside: Vec::new(),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Database { name, name_in_dump, owner, owner_has_all_rights, other_owners } in &self.databases {
            let was = name_in_dump
                .as_ref()
                .filter(|source| *source != name)
                .map(|source| format!(" from the dump's {source}"));
            let rights = match owner_has_all_rights {
                true => format!("Its owner {owner} may use and change all that came."),
                false if !other_owners.is_empty() => {
                    let roles = listed(other_owners.iter().map(|role| ident(role)));
                    format!("Other roles own what came. For its owner to use that: GRANT {roles} TO {}", ident(owner))
                }
                false => format!("Its owner {owner} has the rights that the dump gives it."),
            };
            writeln!(f, "The database {name} of {} is loaded{}. {rights}", self.cluster, was.unwrap_or_default())?;
        }
        let lists: [(&str, Vec<&String>); 6] = [
            ("New roles, as the dump defines them", self.roles_created.iter().collect()),
            (
                "New roles that the dump only names, with no login until spec.roles lists them",
                self.roles_without_login.iter().collect(),
            ),
            (
                "Roles that existed, and keep their passwords, attributes and settings",
                self.roles_unchanged.iter().collect(),
            ),
            (
                "Roles whose MD5 password cannot log in, until spec.roles lists them",
                self.roles_with_md5.iter().collect(),
            ),
            ("Left out", self.left_out.iter().collect()),
            ("What was written to the old database during the load is kept in", self.set_aside.iter().collect()),
        ];
        for (title, names) in lists.into_iter().filter(|(_, names)| !names.is_empty()) {
            let more = names.len().checked_sub(MOST_NAMED + 1).map(|count| format!(" and {} more", count + 1));
            writeln!(f, "{title}: {}{}.", listed(names.iter().take(MOST_NAMED)), more.unwrap_or_default())?;
        }
        Ok(())
    }
}

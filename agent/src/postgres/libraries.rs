//! Keeps data from libraries that sort its text in another order than its indexes have.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::check::Libc;
use super::sql;
use crate::problem::BadSpec;
use crate::{Layout, files};

/// In the data directory. It gets there before the first client does.
pub const FILE: &str = "howdah-libraries.json";
const FORMAT: u32 = 1;

/// The locales whose order is that of the code points, and so is the same everywhere.
const FIXED: &str = r"^(C|POSIX)($|\.)";

/// A C library has one version for all locales. ICU has one for its algorithm, and another for what languages add.
const VERSIONS: &str = "
    SELECT (SELECT pg_collation_actual_version(min(oid)) FROM pg_collation WHERE collprovider = 'c' AND collcollate !~* $1),
           (SELECT string_agg(pg_collation_actual_version(oid), ' and ' ORDER BY collname) FROM pg_collation
            WHERE collname IN ('und-x-icu', 'sv-x-icu') AND collnamespace = 'pg_catalog'::regnamespace)";

/// Whether the database's default, an index or a partition key has a collation of the provider `$2`.
const DEPENDS: &str = "
    SELECT EXISTS (SELECT FROM (
        SELECT coalesce(to_jsonb(db) ->> 'datlocprovider', 'c'), datcollate::text FROM pg_database db
        WHERE datname = current_database()
        UNION ALL
        SELECT collprovider::text, collcollate::text FROM pg_collation WHERE oid IN (
            SELECT unnest(indcollation::oid[]) FROM pg_index
            UNION SELECT unnest(partcollation::oid[]) FROM pg_partitioned_table)
    ) used (provider, locale) WHERE provider = $2 AND (provider = 'i' OR locale !~* $1))";

/// The libraries that the data was last served with. The file lies in the data directory, so that clones and backups
/// have it too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Libraries {
    format: u32,
    libc: Libc,
    libc_version: Option<String>,
    icu_version: Option<String>,
}

impl Libraries {
    fn file(layout: &Layout) -> PathBuf {
        layout.data().join(FILE)
    }

    /// A file that cannot be read is no reason to keep a database down.
    pub fn recorded(layout: &Layout) -> Result<Option<Self>> {
        let recorded = files::read(&Self::file(layout))?.and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        Ok(recorded.filter(|recorded| recorded.format == FORMAT))
    }

    pub fn record(&self, layout: &Layout) -> Result<()> {
        files::replace(&Self::file(layout), serde_json::to_vec(self)?)
    }

    pub async fn running(layout: &Layout, libc: Libc) -> Result<Self> {
        let row = sql::connect(layout).await?.query_one(VERSIONS, &[&FIXED]).await?;
        Ok(Self { format: FORMAT, libc, libc_version: row.try_get(0)?, icu_version: row.try_get(1)? })
    }

    /// Fails with a [`BadSpec`] if data that was served with `recorded` depends on what differs here.
    pub async fn check_order(&self, recorded: &Self, layout: &Layout) -> Result<()> {
        let libraries = [
            ("c", "C library", &recorded.libc_version, &self.libc_version),
            ("i", "ICU", &recorded.icu_version, &self.icu_version),
        ];
        for (provider, library, before, now) in libraries {
            let (Some(before), true) = (before.as_ref(), before != now) else { continue };
            for database in &sql::databases(layout).await? {
                let why = match sql::connect_with(layout, database, &[]).await {
                    Ok(client) if !client.query_one(DEPENDS, &[&FIXED, &provider]).await?.try_get(0)? => continue,
                    Ok(_) => "",
                    Err(error) if error.as_db_error().is_some_and(|error| error.message().contains("locale")) => {
                        ", which has a locale that the image lacks,"
                    }
                    Err(error) => return Err(error.into()),
                };
                bail!(BadSpec(format!(
                    "spec.image: its {library} has the collation version {}, and the database {database:?}{why} was \
                     indexed with {before}. Use an image of the earlier operating system release, or set \
                     spec.postgres.allowCollationChange and then run REINDEX",
                    now.as_deref().unwrap_or("none")
                )));
            }
        }
        Ok(())
    }
}

/// musl has no collation versions and sorts by code point, so a swap could not even be noticed afterwards.
pub fn check_libc(layout: &Layout, libc: Libc) -> Result<()> {
    let (had, kind) = match Libraries::recorded(layout)?.map(|recorded| recorded.libc) {
        Some(Libc::Glibc) => (Libc::Glibc, "glibc. Use one with glibc, such as a Debian image"),
        Some(Libc::Musl) => (Libc::Musl, "musl. Use one with musl, such as an Alpine image"),
        None => return Ok(()),
    };
    ensure!(
        had == libc,
        BadSpec(format!("spec.image: it has another C library than the data, which was made with {kind}"))
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r#"{"format":1,"libc":"glibc","libcVersion":"2.41","icuVersion":null}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Libraries>(stored).unwrap()).unwrap(), stored);
    }
}

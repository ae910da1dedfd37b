//! Copies the source of a replica: for its founder, and for a leader that cannot follow with the data that it has.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use howdah_archive::SEGMENT_BYTES;
use howdah_contract::pod::PEER_ROLE;
use howdah_quorum::{Repair, SystemId};
use serde::Deserialize;

use super::founder::ResetOnDrop;
use super::{Bootstrapper, Site, fitting};
use crate::clients::remote::{Remote, judge};
use crate::postgres::{args, datadir, libraries};
use crate::problem::Lasting;
use crate::replica::archive::{Archive, write_histories};
use crate::replica::{locate, stream};
use crate::{Layout, files};

#[derive(Deserialize)]
struct SourceFacts {
    major: u32,
    bytes: u64,
    segment_bytes: u64,
    has_tablespaces: bool,
    has_superuser: bool,
    has_peer: bool,
}

impl SourceFacts {
    fn query() -> String {
        format!(
            "SELECT json_build_object(
                'major', current_setting('server_version_num')::int / 10000,
                'bytes', (SELECT coalesce(sum(pg_database_size(oid)), 0) FROM pg_database
                          WHERE has_database_privilege(oid, 'CONNECT')),
                'segment_bytes', pg_size_bytes(current_setting('wal_segment_size')),
                'has_tablespaces', EXISTS (SELECT FROM pg_tablespace WHERE spcname !~ '^pg_'),
                'has_superuser', EXISTS (SELECT FROM pg_roles, pg_database
                                         WHERE rolname = 'postgres' AND rolsuper AND rolcanlogin AND datname = 'postgres'),
                'has_peer', EXISTS (SELECT FROM pg_roles WHERE rolname = '{PEER_ROLE}' AND rolreplication AND rolcanlogin))"
        )
    }

    /// A copy cannot be written to, so what Howdah needs in it must come from the source.
    fn objection(&self) -> Option<String> {
        if self.segment_bytes != SEGMENT_BYTES || self.has_tablespaces {
            Some(
                "the source has tablespaces, or WAL segments of another size than 16MB. Use spec.bootstrap.import"
                    .to_owned(),
            )
        } else if !self.has_superuser {
            Some("the source lacks the superuser postgres or the database postgres. Create them there".to_owned())
        } else {
            let remedy = format!("Run `CREATE ROLE {PEER_ROLE} LOGIN REPLICATION` there");
            (!self.has_peer)
                .then(|| format!("the source lacks the role as which instances follow each other. {remedy}"))
        }
    }
}

impl Bootstrapper {
    /// Leaves a draft that starts as a standby. Data that it is to replace may go first, and so must have `system_id`.
    pub(super) async fn copy_source(&self, site: &Site, system_id: Option<&SystemId>) -> Result<()> {
        let config = self.postgres.configuration.borrow().latest.replica.clone().unwrap_or_default();
        let make_room = async |theirs: SystemId| {
            ensure!(system_id.is_none_or(|ours| *ours == theirs), Lasting("the source is another database".to_owned()));
            self.postgres.volume.with(datadir::begin_draft).await
        };
        if let Some(remote) = locate(&self.postgres, &config).await? {
            let facts: SourceFacts = remote.ask(&self.postgres.runner, &SourceFacts::query()).await?;
            site.check_major("the source", facts.major)?;
            facts.objection().map_or(Ok(()), |objection| Err(Lasting(objection)))?;
            make_room(stream::identify(&remote, &self.postgres.runner).await?.0).await?;
            site.stream_copy(&remote, facts.bytes).await?;
        } else {
            let mut archive =
                Archive::open(config.repository.as_ref().context("there is no source")?, &self.postgres).await?;
            make_room(archive.system_id()).await?;
            let (repository, goal) = (archive.repository.clone(), howdah_archive::Goal::default());
            let mut detour = super::detour::Detour::new(&repository, &goal);
            loop {
                archive.plan = fitting(archive.plan, site.free_bytes().await?);
                let Err(error) = site.unpack_copy(&archive).await else { break };
                archive.plan = detour.after(site, &archive.plan, error).await?;
            }
        }
        site.disown_draft().await?;
        self.postgres.volume.with(|layout| adapt(&datadir::draft(layout))).await
    }

    pub(crate) async fn resync(&self, repair: Repair, system_id: &SystemId) -> Result<()> {
        let _reset = ResetOnDrop(&self.progress);
        let (config, version) = self.postgres.config()?;
        let remote = locate(&self.postgres, &config.replica.clone().unwrap_or_default()).await?;
        if let Some(remote) = remote
            && repair == Repair::Rewind
        {
            self.postgres.rewind(remote.conninfo()).await?;
            return self.postgres.volume.with(|layout| adapt(&layout.data())).await;
        }
        let site = self.site(&config, version.major);
        site.begin().await?;
        self.copy_source(&site, Some(system_id)).await?;
        site.clear_scratch().await?;
        self.postgres.volume.with(datadir::adopt_draft).await
    }
}

impl Site {
    async fn stream_copy(&self, remote: &Remote, bytes: u64) -> Result<()> {
        let mut options = args!["-D", self.draft().display(), "--no-password", "--wal-method=stream"];
        options.extend(args!["--checkpoint=fast", "--no-manifest", "--no-sync"]);
        let environment = remote.environment("");
        let copy = async {
            judge("cannot copy the source", self.runner.run_with("pg_basebackup", options, "", &environment).await?)
        };
        self.metered(bytes, copy).await
    }

    /// With the WAL that makes it consistent, since only a server that answers is fed more.
    async fn unpack_copy(&self, archive: &Archive) -> Result<()> {
        let (plan, wal) = (&archive.plan, self.draft().join("pg_wal"));
        self.unpack(&archive.line, plan, async |_| Ok(())).await?;
        let own = plan.first_segment()..plan.backup().end.lsn.last_segment().next();
        let fetched = archive.fetch(&plan.lineage, own.clone(), &wal).await?;
        ensure!(fetched >= own.end, "the repository lacks WAL segment {}", plan.lineage.name_of(fetched));
        let lineage = plan.lineage.clone();
        self.volume.with(move |_| write_histories(&lineage, wal)).await
    }
}

/// The configuration of a server that Howdah did not make names files and libraries that are not here.
fn adapt(data: &Path) -> Result<()> {
    if !data.join(libraries::FILE).try_exists()? {
        files::replace(&data.join("postgresql.conf"), "")?;
    }
    files::replace(&data.join("postgresql.auto.conf"), "")?;
    [Layout::ORIGIN_FILE, "recovery.signal"].into_iter().try_for_each(|name| files::remove(&data.join(name)))?;
    files::replace(&data.join("standby.signal"), "")
}

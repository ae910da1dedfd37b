//! What Howdah itself keeps in the database `postgres`.

use anyhow::Result;
use howdah_contract::pod::POOLER_ROLE;
use howdah_contract::provision::OWN_PREFIX;

use super::{Problems, Session};
use crate::postgres::check::Version;
use crate::postgres::conf::STATEMENTS;
use crate::postgres::hot_pages;

/// Gives PgBouncer a role's SCRAM verifier.
pub const VERIFIER_FUNCTION: &str = "howdah.verifier";

const STATE: &str = "
    SELECT EXISTS (SELECT FROM pg_extension WHERE extname = $1),
           coalesce(has_function_privilege(r.oid, p.oid, 'EXECUTE') AND has_schema_privilege(r.oid, p.pronamespace, 'USAGE')
                    AND p.prosecdef AND p.proowner = 'postgres'::regrole AND p.prosrc = $4, false),
           r.rolcanlogin,
           -- A grant of its own outlasts one that is taken from PUBLIC.
           coalesce(r.rolconnlimit = -1, false)
               AND EXISTS (SELECT FROM aclexplode(d.datacl) WHERE grantee = r.oid AND privilege_type = 'CONNECT'),
           to_regproc($5) IS NOT NULL
    FROM pg_database d LEFT JOIN pg_roles r ON r.rolname = $2 LEFT JOIN pg_proc p ON p.oid = to_regprocedure($3 || '(text)')
    WHERE d.datname = current_database()";

pub(super) async fn keep(session: &Session, version: &Version, pooler: bool, problems: &mut Problems) -> Result<()> {
    let source = format!(
        "SELECT rolname::text, rolpassword FROM pg_authid
         WHERE rolname = $1 AND rolcanlogin AND rolpassword IS NOT NULL AND coalesce(rolvaliduntil > now(), true)
           AND rolname <> 'postgres' AND NOT starts_with(rolname, '{OWN_PREFIX}')"
    );
    let row = session
        .0
        .query_one(STATE, &[&STATEMENTS, &POOLER_ROLE, &VERIFIER_FUNCTION, &source, &hot_pages::FUNCTION])
        .await?;
    let may_connect: bool = row.try_get(3)?;
    let (has_statements, has_function, logs_in): (bool, bool, Option<bool>) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    if version.has_statements && !has_statements {
        let create = vec![format!("CREATE EXTENSION {STATEMENTS} SCHEMA public")];
        // The spec does not ask for it, so no failure is held against the spec.
        session.run(STATEMENTS, "", create, &mut Problems::default()).await?;
    }
    // The two libraries come in one package.
    if version.has_statements && !row.try_get::<_, bool>(4)? {
        session.run(hot_pages::FUNCTION, "", vec![hot_pages::definition()], &mut Problems::default()).await?;
    }
    let mut statements = Vec::new();
    match logs_in {
        None if pooler => statements.push(format!("CREATE ROLE {POOLER_ROLE} LOGIN")),
        Some(now) if now != pooler => {
            statements.push(format!("ALTER ROLE {POOLER_ROLE} {}LOGIN", if now { "NO" } else { "" }))
        }
        _ => {}
    }
    statements.extend((pooler && !may_connect).then(|| {
        format!("GRANT CONNECT ON DATABASE postgres TO {POOLER_ROLE}; ALTER ROLE {POOLER_ROLE} CONNECTION LIMIT -1")
    }));
    statements.extend((pooler && !has_function).then(|| {
        format!(
            "CREATE SCHEMA IF NOT EXISTS howdah;
             CREATE OR REPLACE FUNCTION {VERIFIER_FUNCTION}(text) RETURNS TABLE (role text, verifier text)
             LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $${source}$$;
             ALTER FUNCTION {VERIFIER_FUNCTION} OWNER TO postgres;
             REVOKE ALL ON FUNCTION {VERIFIER_FUNCTION} FROM PUBLIC;
             GRANT USAGE ON SCHEMA howdah TO {POOLER_ROLE};
             GRANT EXECUTE ON FUNCTION {VERIFIER_FUNCTION} TO {POOLER_ROLE}"
        )
    }));
    session.run("spec.pooler", "Drop what is in the way in the database postgres", statements, problems).await.map(drop)
}

//! Loads one of `pg_dump`'s archives, which is first put on the volume so that `pg_restore` can work in parallel.
//!
//! `pg_restore` cannot be told which roles to use. So it sets no owner and no grant, and those statements are taken
//! from the archive's script, rewritten as any other's, and run afterwards.

use std::process::Stdio;

use anyhow::Result;

use super::input::{Bytes, Form};
use super::lexer::{Lexer, Piece};
use super::rewrite::Rewriter;
use super::script;
use super::session::Pod;
use crate::program::Program;
use crate::remote;

/// Each leaves the archive at `dump`. A tar file may have it in a folder.
const UNPACK_CUSTOM: &str = "cat >dump";
const UNPACK_TAR: &str = r#"mkdir files && tar -xf - -C files && chmod -R u+rwX files || exit
    contents=$(find files -name toc.dat)
    test -f "$contents" || { echo 'error: the tar file is not one archive of pg_dump. Unpack it, and load the dump in it' >&2; exit 1; }
    ln -s "${contents%/*}" dump"#;
const DESCRIBE: &str = r"pg_restore --list dump >all || exit
    grep -avE '^[0-9]+; 0 [0-9]+ (TABLE DATA|BLOBS) ' all >schema
    pg_restore --verbose --use-list=schema --file=- dump";
/// Its input is a pattern for each entry to leave out.
const RESTORE: &str = r#"cat >unwanted && grep -avf unwanted all >wanted
    pg_restore --use-list=wanted --exit-on-error --no-owner --no-acl --no-tablespaces --dbname="$PGDATABASE" "$@" dump"#;

pub struct Archive<'a> {
    pub pod: &'a Pod,
    pub scratch: &'a str,
    pub jobs: usize,
}

/// What is done around `pg_restore`.
struct Frame {
    before: String,
    unwanted: String,
    after: Vec<u8>,
}

impl Archive<'_> {
    fn in_scratch(&self, database: &str, script: &str) -> Program {
        let script = format!("umask 077; mkdir -p \"$1\" && cd \"$1\" && shift || exit\n{script}");
        self.pod.at_work(database, true, &script).args([self.scratch])
    }

    pub async fn load(&self, form: Form, bytes: Bytes, mut rewriter: Rewriter) -> Result<Rewriter> {
        let database = rewriter.database();
        let run = |script: &str| self.in_scratch(&database, script);
        let (unpack, dump) = (if form == Form::Tar { UNPACK_TAR } else { UNPACK_CUSTOM }, remote::read_aside(bytes));
        if rewriter.is_adding() {
            remote::exchange(&run(unpack), dump, Stdio::null()).await?;
            return self.load_as_script(rewriter).await;
        }
        let schema = remote::exchange(&run(&format!("{unpack} || exit\n{DESCRIBE}")), dump, Stdio::piped()).await?;
        // `pg_restore` would not have its bytes checked.
        if memchr::memmem::find(&schema.output, b"\nSET client_encoding = 'SQL_ASCII';").is_some() {
            return self.load_as_script(rewriter).await;
        }
        let Frame { before, unwanted, after } = frame(&schema.output, &mut rewriter)?;

        let psql = run("$PSQL --output=/dev/null");
        if !before.is_empty() {
            remote::exchange(&psql, remote::given(before), Stdio::null()).await?;
        }
        let schemas = rewriter.omissions.schemas.iter().map(|name| format!("--exclude-schema={name}"));
        let restore = run(RESTORE).args([format!("--jobs={}", self.jobs)]).args(schemas);
        remote::exchange(&restore, remote::given(unwanted), Stdio::null()).await?;
        remote::exchange(&psql, remote::given(after), Stdio::null()).await?;
        Ok(rewriter)
    }

    /// Nothing is parallel then. A script that breaks off lacks its last lines, and is not committed.
    async fn load_as_script(&self, rewriter: Rewriter) -> Result<Rewriter> {
        let (reader, writer) = std::io::pipe()?;
        let convert = self.in_scratch("postgres", "pg_restore --file=- dump");
        let converting = remote::exchange(&convert, remote::given(""), writer.into());
        let loading = script::load(self.pod, Box::new(std::io::BufReader::new(reader)), rewriter);
        match tokio::join!(converting, loading) {
            (Err(error), Err(_)) if error.to_string().contains("pg_restore: error") => Err(error),
            (_, loaded) => loaded,
        }
    }
}

/// With `--verbose`, the script gives the number of each entry, as `TOC entry 215 (class 1259 OID 16386)`.
fn frame(schema: &[u8], rewriter: &mut Rewriter) -> Result<Frame> {
    let (mut lexer, mut entry) = (Lexer::new(schema), None::<u32>);
    let after = format!("SET session_replication_role = replica; {}", rewriter.opening()).into_bytes();
    let mut frame = Frame { before: String::new(), unwanted: "^;\n".to_owned(), after };
    while let Some((_, piece)) = lexer.next_piece()? {
        let (mut is_for_after, mut is_refresh) = (false, false);
        match &piece {
            Piece::Comment(text) => {
                entry = text.strip_prefix("TOC entry ").and_then(|text| text.split(' ').next()?.parse().ok()).or(entry);
            }
            Piece::Statement(it) => {
                // It must run with the rights of the view's owner.
                is_refresh = it.has_at(0, "REFRESH");
                is_for_after = it.is_about_rights() || it.begins(&["SET", "RESET", "SELECT pg_catalog . set_config"]);
            }
            Piece::Command(_) | Piece::Rows(_) => {}
        }
        let is_definition = matches!(piece, Piece::Statement(_)) && !is_for_after;
        let text = rewriter.rewrite(piece)?;
        if is_refresh || is_definition && text.is_empty() {
            frame.unwanted.extend(entry.map(|entry| format!("^{entry};\n")));
        }
        if is_for_after || is_refresh {
            frame.after.extend(text.into_iter().chain(*b"\n"));
        }
        let needed = std::mem::take(&mut rewriter.roles.needed);
        frame.before.extend((!needed.is_empty()).then(|| format!("RESET SESSION AUTHORIZATION; {needed}\n")));
    }
    frame.after.extend(rewriter.closing()?.bytes());
    Ok(frame)
}

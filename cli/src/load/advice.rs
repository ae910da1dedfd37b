//! Turns what psql or `pg_restore` says into the place, the cause and the remedy.

use super::draft::Mode;

const MOST_LINES: usize = 5;
const LONGEST_LINE: usize = 240;

pub fn explain(said: &str, mode: Mode) -> String {
    let is_error = |line: &&str| ["ERROR:", "FATAL:", "error:"].iter().any(|word| line.contains(word));
    let lines: Vec<&str> = said.lines().skip_while(|line| !is_error(line)).collect();
    let Some((first, rest)) = lines.split_first() else { return said.to_owned() };
    let first = match first.strip_prefix("psql:<stdin>:").and_then(|rest| rest.split_once(": ")) {
        Some((line, error)) => format!("line {line}: {error}"),
        None => first.replace("pg_restore: error: could not execute query: ", ""),
    };
    let details = rest.iter().take_while(|line| !line.starts_with("pg_restore:") && !line.starts_with("psql:"));
    let details = details.filter(|line| !["", "^"].contains(&line.trim())).map(|line| format!("  {line}"));
    let shown = [first.clone()].into_iter().chain(details).take(MOST_LINES);
    shown.map(|line| format!("{line:.LONGEST_LINE$}")).chain(remedy(&first, mode)).collect::<Vec<_>>().join("\n")
}

fn remedy(error: &str, mode: Mode) -> Option<String> {
    let has = |words: &[&str]| words.iter().any(|word| error.contains(word));
    Some(if has(&["is not available", "could not open extension control file"]) {
        "Give the cluster a spec.image that has this extension, or leave it out with --exclude-extension NAME."
    } else if has(&["can only create extension in database"]) {
        "Leave it out with --exclude-extension NAME, and its tables with --exclude-schema NAME. Install it afterwards."
    } else if has(&["locale name"]) {
        "The image lacks this locale. With --default-locale the database gets the cluster's, in which text may sort otherwise."
    } else if has(&["unsupported version"]) {
        "It is from a newer pg_dump than the cluster's PostgreSQL. Convert it with that version's `pg_restore --file dump.sql`."
    } else if has(&["invalid byte sequence"]) {
        "Its text is in another encoding than it says. Dump it with pg_dump --encoding, and the one that the text has."
    } else if has(&["permission denied"]) {
        "With --no-owner, the superuser loads all and gives it to the database's owner."
    } else if has(&["No space left"]) {
        "Raise spec.storage.size."
    } else if has(&["DISCARD ALL cannot run inside a transaction block"]) {
        "The script begins a transaction that it never commits."
    } else if has(&["end of file", "Unexpected EOF", "possibly corrupt archive"]) {
        "The file is damaged or cut short. Copy or dump it again."
    } else if has(&["relation", "schema"]) && has(&["does not exist"]) && mode != Mode::Add {
        "If the dump has only rows, or builds on what the database has, load it with --add."
    } else {
        return None;
    }
    .to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_is_told_with_its_details_and_remedy() {
        let said = "pg_restore: creating TABLE t\n\
            pg_restore: error: could not execute query: ERROR:  extension \"vector\" is not available\n\
            HINT:  Install it.\n\npg_restore: error: a worker process died unexpectedly";
        let explained = explain(said, Mode::Fill);
        let lines: Vec<&str> = explained.lines().collect();
        assert_eq!(lines[..2], ["ERROR:  extension \"vector\" is not available", "  HINT:  Install it."]);
        assert!(lines[2].contains("--exclude-extension") && lines.len() == 3);
        assert_eq!(explain("psql:<stdin>:7: ERROR:  no", Mode::Fill), "line 7: ERROR:  no");
        assert_eq!(explain("the primary does not answer", Mode::Fill), "the primary does not answer");
    }
}

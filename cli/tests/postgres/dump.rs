//! `dump`, and `load` as its mirror.

use std::io::Write;
use std::process::Stdio;

use crate::laptop::Laptop;
use crate::load::{SHOP, USE, USED, until};
use crate::server::Version::Newest;

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn each_format_is_read_by_postgresqls_own_tools_and_by_load() {
    let laptop = Laptop::new(Newest, Newest);
    laptop.on_old(SHOP);
    laptop.run("old pg_dump | howdah load shop -f -");
    let fingerprint = "pg_dump --restrict-key=a app | md5sum";
    let before = laptop.run(fingerprint);
    for (arguments, file, to_sql) in [
        ("", "shop-app-*.dump", "pg_restore -f -"),
        ("-f a.sql.gz", "a.sql.gz", "zcat"),
        ("-f a.sql.zst", "a.sql.zst", "zstd -dc"),
        ("-f folder/ -- --jobs 2", "folder", "pg_restore -f -"),
        ("-f - >piped", "piped", "pg_restore -f -"),
        ("--all -f all.sql", "all.sql", "cat"),
    ] {
        laptop.run(&format!("howdah dump shop {arguments}"));
        assert_eq!(laptop.run(&format!("{to_sql} {file} | grep -c größe")), "20000");
        laptop.run(&format!("howdah load shop --replace -y -f {file}"));
        assert_eq!(laptop.run(fingerprint), before, "{file}");
    }
    assert_eq!(laptop.ask("app", "app", USE), USED);
    assert_eq!(laptop.run("stat -c %a all.sql folder/toc.dat"), "600\n600");

    let (files, inventory) = (laptop.run("ls -A; md5sum all.sql"), laptop.inventory());
    laptop.fails("howdah dump shop -f all.sql", &["--overwrite"]);
    laptop.fails("howdah dump shop -f all.sql --overwrite -d nowhere", &["\"nowhere\" does not exist"]);
    laptop.fails("howdah dump shop -f other/ -- --table nothing", &["no matching tables"]);
    laptop.fails("howdah dump shop -f - >/dev/full", &["No space left"]);
    laptop.fails("mkdir empty; cd empty; trap 'rmdir ../empty' EXIT; howdah dump shop -f ./", &["a new folder"]);
    laptop.fails("howdah dump shop -f nowhere/a.sql", &["--file nowhere/a.sql"]);
    assert_eq!((laptop.run("ls -A; md5sum all.sql"), laptop.inventory()), (files, inventory));
}

#[test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
fn a_dump_that_is_ended_gives_up_its_locks_and_leaves_no_file() {
    let laptop = Laptop::new(Newest, Newest);
    laptop.ask("app", "app", "CREATE TABLE t ()");
    let mut locker = laptop.shell("exec psql -q app").stdin(Stdio::piped()).spawn().unwrap();
    locker.stdin.as_mut().unwrap().write_all(b"BEGIN; LOCK t;\n").unwrap();
    let locks = || laptop.ask("app", "app", "SELECT count(*) FROM pg_locks WHERE relation = 't'::regclass");
    until(|| locks() == "1");
    let files = laptop.run("ls -A");
    for file in ["a.dump", "folder/"] {
        let mut dump = laptop.shell(&format!("exec howdah dump shop -f {file}")).spawn().unwrap();
        until(|| locks() == "2");
        laptop.run(&format!("kill {}", dump.id()));
        assert!(!dump.wait().unwrap().success());
        until(|| locks() == "1" && !laptop.inventory().contains("howdah_dump"));
        assert_eq!(laptop.run("ls -A"), files);
    }
    locker.wait().unwrap();
}

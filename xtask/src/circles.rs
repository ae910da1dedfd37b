//! Finds sibling modules that import each other in a circle.
//!
//! A module counts as using a sibling if any file in it names anything in that one, also through a re-export. What a
//! module's own parent defines is free to all its children. Tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the root of a crate.
type ModulePath = Vec<String>;

/// One line for each circle among the modules under `src`.
pub fn find(src: &Path) -> Result<Vec<String>> {
    let mut sources = BTreeMap::new();
    read(src, &[], &mut sources)?;
    circles(&sources)
}

fn read(folder: &Path, parent: &[String], sources: &mut BTreeMap<ModulePath, String>) -> Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_stem().context("a file has no name")?.to_string_lossy().into_owned();
        let is_parent = ["mod", "lib", "main"].contains(&name.as_str());
        if name == "bin" || name == "tests" {
            continue;
        }
        let module: ModulePath = parent.iter().cloned().chain((!is_parent).then_some(name)).collect();
        if path.is_dir() {
            read(&path, &module, sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            *sources.entry(module).or_default() += &std::fs::read_to_string(&path)?;
        }
    }
    Ok(())
}

/// What one file names, as it is written.
#[derive(Default)]
struct Mentions {
    paths: Vec<ModulePath>,
    re_exports: Vec<ModulePath>,
}

impl Mentions {
    fn gather(&mut self, tokens: TokenStream) {
        let tokens: Vec<TokenTree> = tokens.into_iter().collect();
        let mut rest = tokens.as_slice();
        while let [first, tail @ ..] = rest {
            rest = match (first, tail) {
                (TokenTree::Group(group), _) if group.stream().to_string().replace(' ', "") == "cfg(test)" => {
                    past_item(tail)
                }
                (TokenTree::Group(group), _) => {
                    self.gather(group.stream());
                    tail
                }
                (TokenTree::Ident(word), [next, tree @ ..]) if word == "pub" && next.to_string() == "use" => {
                    expand(tree, Vec::new(), &mut self.re_exports)
                }
                (TokenTree::Ident(word), _) if word == "crate" || word == "super" => {
                    expand(rest, Vec::new(), &mut self.paths)
                }
                _ => tail,
            };
        }
    }
}

fn past_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_end = |token: &TokenTree| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        other => other.to_string() == ";",
    };
    tokens.iter().position(is_end).map_or(&[], |end| &tokens[end + 1..])
}

/// Adds the paths of a tree such as `a::{b, c::d}`, and returns what follows it.
fn expand<'a>(tokens: &'a [TokenTree], mut path: ModulePath, paths: &mut Vec<ModulePath>) -> &'a [TokenTree] {
    match tokens {
        [TokenTree::Group(group), rest @ ..] => {
            let inner: Vec<TokenTree> = group.stream().into_iter().collect();
            for branch in inner.split(|token| token.to_string() == ",") {
                expand(branch, path.clone(), paths);
            }
            rest
        }
        [segment, rest @ ..] => {
            path.push(segment.to_string());
            match rest {
                [one, two, rest @ ..] if one.to_string() + &two.to_string() == "::" => expand(rest, path, paths),
                _ => {
                    paths.push(path);
                    rest
                }
            }
        }
        [] => &[],
    }
}

fn absolute(module: &[String], written: &[String]) -> ModulePath {
    let mut path = module.to_vec();
    for segment in written {
        match segment.as_str() {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            _ => path.push(segment.clone()),
        }
    }
    path
}

fn circles(sources: &BTreeMap<ModulePath, String>) -> Result<Vec<String>> {
    let (mut mentions, mut origins) = (Vec::new(), BTreeMap::new());
    for (module, text) in sources {
        let mut found = Mentions::default();
        found.gather(text.parse().map_err(|error| anyhow!("{}: {error}", module.join("::")))?);
        mentions.extend(found.paths.iter().map(|written| (module, absolute(module, written))));
        for origin in found.re_exports.iter().map(|written| absolute(module, written)) {
            origins.extend(
                origin.last().map(|name| ([module.as_slice(), std::slice::from_ref(name)].concat(), origin.clone())),
            );
        }
    }
    let mut uses: BTreeMap<ModulePath, BTreeSet<ModulePath>> = BTreeMap::new();
    for (module, path) in mentions {
        let path = (1..=path.len()).find_map(|length| origins.get(&path[..length])).unwrap_or(&path);
        let Some(fork) = module.iter().zip(path).position(|(ours, theirs)| ours != theirs) else { continue };
        if sources.contains_key(&path[..=fork]) {
            uses.entry(module[..=fork].to_vec()).or_default().insert(path[..=fork].to_vec());
        }
    }
    let reach: BTreeMap<_, _> = uses.keys().map(|module| (module, reachable(&uses, module))).collect();
    let circle = |module: &ModulePath| {
        let members = reach[module].iter().filter(|other| reach.get(**other).is_some_and(|back| back.contains(module)));
        members.map(|member| member.join("::")).collect::<Vec<_>>().join(", ")
    };
    Ok(uses.keys().map(circle).filter(|members| !members.is_empty()).collect::<BTreeSet<_>>().into_iter().collect())
}

fn reachable<'a>(
    uses: &'a BTreeMap<ModulePath, BTreeSet<ModulePath>>,
    start: &'a ModulePath,
) -> BTreeSet<&'a ModulePath> {
    let (mut found, mut open) = (BTreeSet::new(), vec![start]);
    while let Some(module) = open.pop() {
        open.extend(uses.get(module).into_iter().flatten().filter(|used| found.insert(*used)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[(&str, &str)]) -> Vec<String> {
        let module = |name: &str| name.split_terminator('/').map(str::to_owned).collect();
        circles(&files.iter().map(|(name, text)| (module(name), (*text).to_owned())).collect()).unwrap()
    }

    #[test]
    fn a_circle_is_found_however_it_is_written() {
        let a = ("a", "use crate::{b::{self, B}, c};");
        assert_eq!(found(&[a, ("b", "fn f() { println!(\"{}\", crate::a::A) }"), ("c", "")]), ["a, b"]);
        assert_eq!(found(&[a, ("b", ""), ("c", ""), ("c/d", "use super::super::a::A;")]), ["a, c"]);
        assert_eq!(found(&[("", "pub use a::A;"), a, ("b", "use crate::A;"), ("c", "")]), ["a, b"]);
        let ring = [("p", ""), ("p/a", "use super::b;"), ("p/b", "use super::c;"), ("p/c", "use crate::p::a;")];
        assert_eq!(found(&ring), ["p::a, p::b, p::c"]);
    }

    #[test]
    fn comments_tests_and_parents_make_none() {
        let b = "/// See [`crate::a`].\nuse super::Shared;\n#[cfg(test)]\nmod tests { use crate::a; }";
        assert!(found(&[("", "use crate::{a, b}; struct Shared;"), ("a", "use crate::b;"), ("b", b)]).is_empty());
    }
}

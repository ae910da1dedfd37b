//! Shell completion, in the form that kubectl asks of a plugin: one candidate a line, and then a directive.

use std::time::Duration;

use anyhow::Result;
use clap::{Arg, Command, CommandFactory};
use howdah_crds::PostgresCluster;

use crate::command::CommandLine;
use crate::kubectl::{CLUSTERS, Kubectl};
use crate::output::print;

const DEADLINE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
enum Wanted {
    /// Each may be followed by a tab and its meaning.
    Words(Vec<String>),
    Files,
    Namespaces,
    Contexts,
    Clusters,
    Instances(String),
}

/// The last of `words` is the one being typed.
pub async fn answer(words: &[String]) {
    let (typed, before) = words.split_last().map_or(("", words), |(last, before)| (last.as_str(), before));
    let (wanted, kubectl, typed) = wanted(before, typed);
    let directive = if wanted == Wanted::Files { ":0" } else { ":4" };
    let candidates = candidates(wanted, &kubectl).await.unwrap_or_default();
    let lines =
        candidates.iter().map(String::as_str).filter(|candidate| candidate.starts_with(typed)).chain([directive]);
    let _nobody_is_listening = print(lines.collect::<Vec<_>>().join("\n"));
}

async fn candidates(wanted: Wanted, kubectl: &Kubectl) -> Result<Vec<String>> {
    let names = async |arguments: [&str; 3]| {
        let text = kubectl.command(arguments).output().await?;
        Ok(text.lines().map(|line| line.trim_start_matches("namespace/").to_owned()).collect())
    };
    match wanted {
        Wanted::Words(words) => Ok(words),
        Wanted::Files => Ok(Vec::new()),
        Wanted::Namespaces => names(["get", "namespaces", "--output=name"]).await,
        Wanted::Contexts => names(["config", "get-contexts", "--output=name"]).await,
        Wanted::Clusters => Ok(kubectl
            .get::<PostgresCluster>(&[CLUSTERS])
            .await?
            .into_iter()
            .filter_map(|cluster| cluster.metadata.name)
            .collect()),
        Wanted::Instances(cluster) => {
            let status = kubectl.find::<PostgresCluster>(CLUSTERS, &cluster).await?.and_then(|cluster| cluster.status);
            Ok(status
                .into_iter()
                .flat_map(|status| status.instances)
                .map(|instance| format!("{}\t{:?}", instance.name, instance.phase))
                .collect())
        }
    }
}

/// What can come next, where to look it up, and how it begins.
fn wanted<'a>(before: &[String], typed: &'a str) -> (Wanted, Kubectl, &'a str) {
    let mut root = CommandLine::command();
    root.build();
    let (mut command, mut names, mut pending) = (&root, Vec::new(), None::<&Arg>);
    let mut kubectl = Kubectl::default();
    kubectl.request_timeout = Some(DEADLINE);
    for word in before {
        let (flag, value) =
            pending.take().map_or_else(|| flag(command, word), |flag| (Some(flag), Some(word.as_str())));
        match (flag, value.map(str::to_owned)) {
            (Some(flag), None) => {
                pending = Some(flag).filter(|flag| flag.get_num_args().is_some_and(|n| n.min_values() > 0))
            }
            (Some(flag), value) if flag.get_id() == "namespace" => kubectl.namespace = value,
            (Some(flag), value) if flag.get_id() == "context" => kubectl.context = value,
            (Some(flag), value) if flag.get_id() == "kubeconfig" => kubectl.kubeconfig = value,
            (Some(_), Some(_)) => {}
            (None, _) => match command.find_subcommand(word) {
                Some(verb) => command = verb,
                None => names.push(word),
            },
        }
    }
    let explained = |word: String, meaning: Option<&clap::builder::StyledStr>| {
        format!("{word}\t{}", meaning.map(ToString::to_string).unwrap_or_default())
    };
    let (wanted, typed) = match (pending, flag(command, typed)) {
        (Some(flag), _) => (values(flag, &names), typed),
        (None, (Some(flag), Some(value))) if typed.contains('=') => (values(flag, &names), value),
        _ if typed.starts_with('-') => {
            let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
            let flags = shown.filter_map(|flag| Some(explained(format!("--{}", flag.get_long()?), flag.get_help())));
            (Wanted::Words(flags.collect()), typed)
        }
        _ if command.has_subcommands() => {
            let verbs = command.get_subcommands().map(|verb| explained(verb.get_name().to_owned(), verb.get_about()));
            (Wanted::Words(verbs.collect()), typed)
        }
        _ => (
            command
                .get_positionals()
                .nth(names.len())
                .map_or(Wanted::Words(vec![]), |argument| values(argument, &names)),
            typed,
        ),
    };
    (wanted, kubectl, typed)
}

/// The flag that a word is, and the value that it holds.
fn flag<'c, 'w>(command: &'c Command, word: &'w str) -> (Option<&'c Arg>, Option<&'w str>) {
    let rest = |flag: &Arg| {
        let long = flag.get_long().and_then(|long| word.strip_prefix("--")?.strip_prefix(long));
        long.filter(|rest| rest.is_empty() || rest.starts_with('='))
            .or_else(|| word.strip_prefix('-')?.strip_prefix(flag.get_short()?))
    };
    let found = command.get_arguments().find_map(|flag| Some((flag, rest(flag)?)));
    found.map_or((None, None), |(flag, rest)| (Some(flag), (!rest.is_empty()).then(|| rest.trim_start_matches('='))))
}

fn values(argument: &Arg, names: &[&String]) -> Wanted {
    match (argument.get_id().as_str(), names.first()) {
        ("namespace", _) => Wanted::Namespaces,
        ("context", _) => Wanted::Contexts,
        ("kubeconfig" | "file", _) => Wanted::Files,
        ("cluster", _) => Wanted::Clusters,
        ("instance", Some(cluster)) => Wanted::Instances(cluster.to_string()),
        ("container", _) => Wanted::Words(vec!["agent".to_owned(), "postgres".to_owned()]),
        _ => Wanted::Words(argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_on_the_line_gets_its_own_kind_of_word() {
        let cases = [
            ("sw", "switchover"),
            ("-n sales rest", "restart restore"),
            ("promote shop --acc", "--accept-data-loss"),
            ("status -o ", "text json yaml"),
            ("status --output=j", "json"),
            ("status -n ", "Namespaces in None"),
            ("status --watch -nsales ", "Clusters in Some(\"sales\")"),
            ("fence --namespace sales --wait shop -y ", "Instances(\"shop\") in Some(\"sales\")"),
            ("backup shop ", ""),
            ("create ", ""),
        ];
        for (line, expected) in cases {
            let words: Vec<String> = line.split(' ').map(str::to_owned).collect();
            let (typed, before) = words.split_last().unwrap();
            let said = match wanted(before, typed) {
                (Wanted::Words(words), _, typed) => {
                    let fitting = words.iter().filter(|word| word.starts_with(typed));
                    fitting.map(|word| word.split('\t').next().unwrap()).collect::<Vec<_>>().join(" ")
                }
                (wanted, kubectl, _) => format!("{wanted:?} in {:?}", kubectl.namespace),
            };
            assert_eq!(said, expected, "{line}");
        }
    }
}

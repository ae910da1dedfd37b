//! Writes the Secrets, and says what the roles, databases and certificates still wait for.

use howdah_contract::flaws::entry;
use howdah_contract::report::ProblemKind;

use super::{Event, Plan, StallReason, Step, drift};
use crate::kind::{Key, Kind};
use crate::objects::logins::{self, MAX_PASSWORD_BYTES, PASSWORD};
use crate::objects::secrets::{self, Secrets};
use crate::objects::served::{self, Lack};
use crate::view::View;

pub fn lookups(view: &View) -> Vec<Key> {
    let provision = &view.settings.provision;
    let supplied = provision.logins().filter_map(|(_, login)| login.password_secret.clone());
    let made = provision.logins().map(|(role, _)| role.secret(view.name()));
    supplied.chain(made).chain(view.settings.tls.server_secret.clone()).map(|name| Kind::Secret.named(name)).collect()
}

pub fn plan(view: &View, plan: &mut Plan) {
    match secrets::all(view) {
        Ok(secrets) => write(view, secrets, plan),
        Err(error) => {
            plan.stalls.push(StallReason::CannotStart.because(format!(
                "Certificates cannot be issued: {error}. Check the operator's HOWDAH_CLUSTER_DOMAIN."
            )))
        }
    }
    for role in view.settings.provision.roles.iter().filter(|role| role.absent || role.login.is_none()) {
        let key = Kind::Secret.named(role.secret(view.name()));
        let is_its = view.snapshot.secret(key.name.clone()).get("username") == Some(&role.name);
        let note = format!("Deleted {key}, whose role cannot log in.");
        let step = Step::delete(view.snapshot, key.clone()).filter(|_| is_its && !logins::is_supplied(view, &key.name));
        plan.push(step.map(|step| step.announced(Event::normal("Deleted", note))));
    }
    for (role, login) in view.settings.provision.logins() {
        plan.unmet.extend(logins::awaited(view, login).map(|name| {
            let path = entry("spec.roles", &role.name);
            format!(
                "{path} waits for a Secret {name} whose key {PASSWORD} has 1 to {MAX_PASSWORD_BYTES} bytes of text."
            )
        }));
    }
    match served::next(view).lack {
        Some(Lack::Awaited(what)) => plan.unmet.push(what),
        Some(Lack::Unusable(why)) => plan.fall_short(StallReason::InvalidSpec.because(why)),
        None => {}
    }
    hear_primary(view, plan);
}

fn write(view: &View, secrets: Secrets, plan: &mut Plan) {
    let (taken, free): (Vec<_>, Vec<_>) = secrets.logins.iter().partition(|it| view.snapshot.is_foreign(&it.key));
    for secret in taken {
        plan.fall_short(StallReason::NameTaken.because(format!(
            "Howdah needs the name of {}, which it did not make. Delete that, set the role's secretName, or name it as \
             the role's passwordSecret.",
            secret.key
        )));
    }
    plan.push(secrets.own.iter().chain(free).filter_map(|secret| drift::ensure(view.snapshot, secret)));
}

fn hear_primary(view: &View, plan: &mut Plan) {
    let (wanted, snapshot) = (logins::provision(view), view.snapshot);
    let report = view.primary().and_then(|primary| primary.answer?.provisioned.as_ref());
    let is_plain = view.spec.roles.is_empty() && view.spec.databases.is_empty() && !wanted.pooler;
    match report {
        Some(report) if report.revision == wanted.revision && !plan.touches(&logins::passwords_key(view)) => {
            plan.provisioned = report.problems.is_empty().then_some(wanted.revision);
            for problem in &report.problems {
                match problem.kind() {
                    ProblemKind::BadSpec => plan.fall_short(StallReason::InvalidSpec.because(&problem.message)),
                    _ => plan.unmet.push(problem.message.clone()),
                }
            }
        }
        // A new primary takes a moment to look, and has what the last one made.
        None if is_plain || view.hibernates() || view.takes_no_writes() => {}
        None if snapshot.status.provisioned == Some(wanted.revision) => {}
        _ => plan.unmet.push("The roles, passwords and databases are being brought up to date.".to_owned()),
    }
}

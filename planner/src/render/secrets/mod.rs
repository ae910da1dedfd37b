//! The Secrets: the passwords and the CA, which are kept with the volumes, and those that are derived from them.

pub mod certificates;
mod data;
pub(super) mod logins;
mod served;
mod trust;

use howdah_contract::flaws;
use howdah_contract::pod::secret::{CA_CERT, USER_CA};
use howdah_contract::report::ProblemKind;
use howdah_crds::names;

use self::data::secret_of;
use self::logins::{MAX_PASSWORD_BYTES, PASSWORD, Passwords};
use self::served::{Lack, Served};
use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::decide::stall::StallReason;
use crate::model::kind::Kind;
use crate::model::naming::passwords_key;
use crate::model::view::View;

/// It also says what the roles, databases and certificates still wait for.
pub(super) fn render(view: &View, hibernates: bool, plan: &mut Plan) {
    let served = served::next(view);
    if let Err(error) = write(view, &served, plan) {
        let message = format!("Certificates cannot be issued: {error}. Check the operator's HOWDAH_CLUSTER_DOMAIN.");
        plan.stalls.push(StallReason::CannotStart.because(message));
    }
    for role in view.settings.provision.roles.iter().filter(|role| role.absent || role.login.is_none()) {
        let key = Kind::Secret.named(role.secret(view.name()));
        if view.snapshot.secret(key.name.clone()).get("username") == Some(&role.name)
            && !logins::is_supplied(view, &key.name)
        {
            let event = Event::normal("Deleted", format!("Deleted {key}, whose role cannot log in."));
            plan.push(Step::delete(view.snapshot, key).map(|step| step.announced(event)));
        }
    }
    for (role, login) in view.settings.provision.logins() {
        plan.unmet.extend(logins::awaited(view, login).map(|name| {
            let path = flaws::entry("spec.roles", &role.name);
            format!(
                "{path} waits for a Secret {name} whose key {PASSWORD} has 1 to {MAX_PASSWORD_BYTES} bytes of text."
            )
        }));
    }
    match served.lack {
        Some(Lack::Awaited(what)) => plan.unmet.push(what),
        Some(Lack::Unusable(why)) => plan.fall_short(StallReason::InvalidSpec.because(why)),
        None => {}
    }
    hear_primary(view, hibernates, plan);
}

/// Whatever exists and is sound is kept as it is. Each Secret comes after those that it is derived from.
fn write(view: &View, served: &Served, plan: &mut Plan) -> Result<(), rcgen::Error> {
    let (snapshot, passwords, authority) = (view.snapshot, Passwords::of(view), trust::authority(view)?);
    let leaves = trust::leaves(view, &authority)?;
    let mut files = leaves.files.clone();
    files.extend(served.files.clone());
    let roots: String = [CA_CERT, USER_CA]
        .iter()
        .filter_map(|file| files.get(*file))
        .map(|roots| served::without_name(roots))
        .collect();
    let key = Kind::Secret.named(names::certificate_secret(view.name()));
    let certificates = served.stamp(leaves.stamp(Object::owned(snapshot, key, secret_of(files))));
    let (taken, free): (Vec<_>, Vec<_>) =
        logins::secrets(view, &passwords, &roots).into_iter().partition(|secret| snapshot.is_foreign(&secret.key));
    for secret in taken {
        plan.fall_short(StallReason::NameTaken.because(format!(
            "Howdah needs the name of {}, which it did not make. Delete that, set the role's secretName, or name it as \
             the role's passwordSecret.",
            secret.key
        )));
    }
    let own = [passwords.secret(view), trust::secret(view, authority), certificates];
    plan.push(own.iter().chain(&free).filter_map(|secret| patch::ensure(snapshot, secret)));
    Ok(())
}

fn hear_primary(view: &View, hibernates: bool, plan: &mut Plan) {
    let wanted = logins::provision(view);
    let report = view.instances.primary().and_then(|primary| primary.answer?.provisioned.as_ref());
    let is_plain = view.spec.roles.is_empty() && view.spec.databases.is_empty() && !wanted.pooler;
    match report {
        Some(report) if report.revision == wanted.revision && !plan.touches(&passwords_key(view.name())) => {
            plan.memory.provisioned = report.problems.is_empty().then_some(wanted.revision);
            for problem in &report.problems {
                match problem.kind() {
                    ProblemKind::BadSpec => plan.fall_short(StallReason::InvalidSpec.because(&problem.message)),
                    _ => plan.unmet.push(problem.message.clone()),
                }
            }
        }
        None if hibernates || view.takes_no_writes() => {}
        // A new primary takes a moment to look, and has what the last one made.
        None if is_plain => plan.awaits_provisioning = true,
        None if view.snapshot.status.provisioned == Some(wanted.revision) => {}
        _ => plan.unmet.push("The roles, passwords and databases are being brought up to date.".to_owned()),
    }
}

//! The Secrets: the passwords and the CA, which are kept with the volumes, and those that are derived from them.

use howdah_contract::pod::secret::{CA_CERT, USER_CA};
use howdah_crds::names;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::logins::{self, Passwords};
use super::{Object, served, trust};
use crate::kind::Kind;
use crate::view::View;

pub struct Secrets {
    /// Each comes after those that it is derived from.
    pub own: [Object; 3],
    /// For applications. They are derived from `own`.
    pub logins: Vec<Object>,
}

/// Whatever exists and is sound is kept as it is.
pub fn all(view: &View) -> Result<Secrets, rcgen::Error> {
    let (passwords, authority) = (Passwords::of(view), trust::authority(view)?);
    let (leaves, served) = (trust::leaves(view, &authority)?, served::next(view));
    let mut files = leaves.files.clone();
    files.extend(served.files.clone());
    let roots: String =
        [CA_CERT, USER_CA].iter().filter_map(|file| files.get(*file)).map(|it| served::without_name(it)).collect();
    let key = Kind::Secret.named(names::certificate_secret(view.name()));
    let certificates = served.stamp(leaves.stamp(Object::owned(view.snapshot, key, body(files))));
    Ok(Secrets {
        logins: logins::secrets(view, &passwords, &roots),
        own: [passwords.secret(view), trust::secret(view, authority), certificates],
    })
}

pub(super) fn body<K: Into<String>>(data: impl IntoIterator<Item = (K, String)>) -> Value {
    let data: Value = data.into_iter().map(|(key, text)| (key, json!(ByteString(text.into_bytes())))).collect();
    json!({"data": data})
}

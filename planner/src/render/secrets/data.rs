//! A Secret's entries.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

pub fn secret_of<K: Into<String>>(entries: impl IntoIterator<Item = (K, String)>) -> Secret {
    let data = entries.into_iter().map(|(key, text)| (key.into(), ByteString(text.into_bytes())));
    Secret { data: Some(data.collect()), ..Secret::default() }
}

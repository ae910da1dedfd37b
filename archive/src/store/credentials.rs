//! Finds credentials among a Secret's entries, under the names that other tools give them.

use std::collections::BTreeMap;

use object_store::aws::AmazonS3ConfigKey as S3;
use object_store::azure::AzureConfigKey as Azure;

use crate::{Entries, Error, Result};

/// Values without the white space around them, by names in lower case and without punctuation.
pub struct Secret {
    values: BTreeMap<String, String>,
    names: String,
}

impl Secret {
    pub fn new(entries: &Entries) -> Self {
        let texts = entries.iter().map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value)));
        let texts: Vec<_> = texts.collect();
        // An entry may be a whole file, such as `~/.aws/credentials`, or an Azure connection string.
        let settings = texts.iter().flat_map(|(_, text)| settings(text));
        let values = settings
            .chain(texts.iter().map(|(name, text)| (*name, text.as_ref())))
            .map(|(name, value)| (simplified(name), value.trim().to_owned()))
            .filter(|(_, value)| !value.is_empty())
            .collect();
        let names = entries.keys().map(String::as_str).take(10).collect::<Vec<_>>().join(", ");
        Self { values, names }
    }

    fn get(&self, names: &[&str]) -> Result<Option<String>> {
        match names.iter().find_map(|name| self.values.get(&simplified(name))) {
            // It could not be sent in a header.
            Some(value) if !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) => Err(Error::Invalid(
                format!("{} in credentialsSecret is not one line of plain text. Was it encoded wrongly?", names[0]),
            )),
            value => Ok(value.cloned()),
        }
    }

    fn lacks(&self, what: &str) -> Error {
        let names = if self.names.is_empty() { "no entries" } else { &self.names };
        Error::Invalid(format!(
            "credentialsSecret must hold {what}, but has {names}. To use the pod's cloud identity, leave \
             credentialsSecret out"
        ))
    }

    pub fn s3(&self) -> Result<Vec<(S3, String)>> {
        let id = self.get(&["AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID", "AWS_ACCESS_KEY", "ACCESS_KEY", "S3_ACCESS_KEY"])?;
        let key = self.get(&[
            "AWS_SECRET_ACCESS_KEY",
            "SECRET_ACCESS_KEY",
            "ACCESS_SECRET_KEY",
            "AWS_SECRET_KEY",
            "SECRET_KEY",
            "S3_SECRET_KEY",
        ])?;
        let (id, key) = id.zip(key).ok_or_else(|| self.lacks("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))?;
        let token = self.get(&["AWS_SESSION_TOKEN", "SESSION_TOKEN", "ACCESS_SESSION_TOKEN"])?;
        Ok([(S3::AccessKeyId, id), (S3::SecretAccessKey, key)]
            .into_iter()
            .chain(token.map(|t| (S3::Token, t)))
            .collect())
    }

    pub fn region(&self) -> Result<Option<String>> {
        self.get(&["AWS_REGION", "AWS_DEFAULT_REGION", "REGION", "ACCESS_REGION"])
    }

    /// A service account's JSON, under any name.
    pub fn google(&self) -> Result<&str> {
        let is_key = |text: &&String| {
            serde_json::from_str::<serde_json::Value>(text).is_ok_and(|json| json.get("private_key").is_some())
        };
        let mut keys: Vec<&String> = self.values.values().filter(is_key).collect();
        keys.dedup();
        match keys[..] {
            [key] => Ok(key),
            _ => Err(self.lacks(
                "one service account's JSON key (HMAC keys go with an s3:// url and the endpoint \
                 storage.googleapis.com)",
            )),
        }
    }

    pub fn azure(&self) -> Result<Vec<(Azure, String)>> {
        let key = self.get(&[
            "AZURE_STORAGE_KEY",
            "AZURE_STORAGE_ACCOUNT_KEY",
            "AZURE_STORAGE_ACCESS_KEY",
            "AZURE_ACCOUNT_KEY",
            "AccountKey",
        ])?;
        let sas =
            self.get(&["AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY", "SAS_TOKEN", "SharedAccessSignature"])?;
        let principal =
            [["AZURE_TENANT_ID", "TENANT_ID"], ["AZURE_CLIENT_ID", "CLIENT_ID"]].map(|name| self.get(&name));
        let [tenant, client] = principal;
        match (key, sas, tenant?, client?, self.get(&["AZURE_CLIENT_SECRET", "CLIENT_SECRET"])?) {
            (Some(key), ..) => Ok(vec![(Azure::AccessKey, key)]),
            (_, Some(sas), ..) => Ok(vec![(Azure::SasKey, sas)]),
            (_, _, Some(tenant), Some(client), Some(secret)) => {
                Ok(vec![(Azure::AuthorityId, tenant), (Azure::ClientId, client), (Azure::ClientSecret, secret)])
            }
            _ => Err(self.lacks(
                "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN, AZURE_STORAGE_CONNECTION_STRING, or AZURE_TENANT_ID, \
                 AZURE_CLIENT_ID and AZURE_CLIENT_SECRET",
            )),
        }
    }

    pub fn azure_account(&self) -> Result<Option<String>> {
        self.get(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_ACCOUNT_NAME", "AccountName"])
    }

    /// What a connection string says of it.
    pub fn azure_endpoint(&self) -> Result<Option<String>> {
        let parts = self.azure_account()?.zip(self.get(&["EndpointSuffix"])?);
        Ok(self.get(&["BlobEndpoint"])?.or(parts.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"))))
    }
}

fn simplified(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase()
}

/// The `name = value` pairs of a text. Of several profiles, those of `[default]`, or else of the first.
fn settings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let profile = text.split_once("[default]").map_or(text, |(_, rest)| rest);
    let lines = profile.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    lines
        .skip_while(|line| line.is_empty() || line.starts_with('['))
        .take_while(|line| !line.starts_with('['))
        .flat_map(|line| line.split(';'))
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.trim_start_matches("export "), value.trim().trim_matches(['"', '\''])))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(entries: &[(&str, &str)]) -> Secret {
        Secret::new(&entries.iter().map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect())
    }

    #[test]
    fn s3_keys_are_found_under_their_usual_names() {
        let file = "[other]\naws_access_key_id=x\n\n[default]\n# note\naws_access_key_id = id\r\n\
                    aws_secret_access_key = k/+=\n[more]\naws_session_token=y\n";
        for entries in [
            &[("AWS_ACCESS_KEY_ID", "id\n"), ("AWS_SECRET_ACCESS_KEY", "k/+=\r\n"), ("AWS_SESSION_TOKEN", "")][..],
            &[("ACCESS_KEY_ID", "id"), ("ACCESS_SECRET_KEY", "k/+=")],
            &[("access-key-id", "id"), ("secretAccessKey", "k/+=")],
            &[("accesskey", "id"), ("secretkey", "k/+=")],
            &[("cloud", file)],
            &[(".env", "export AWS_ACCESS_KEY_ID=id\nexport AWS_SECRET_ACCESS_KEY=\"k/+=\"\n")],
        ] {
            let expected = vec![(S3::AccessKeyId, "id".into()), (S3::SecretAccessKey, "k/+=".into())];
            assert_eq!(secret(entries).s3(), Ok(expected), "{entries:?}");
        }
    }

    #[test]
    fn azure_and_google_credentials_are_found() {
        let string = "DefaultEndpointsProtocol=https;AccountName=acme;AccountKey=a2V5==;EndpointSuffix=core.example\n";
        let connection = secret(&[("AZURE_STORAGE_CONNECTION_STRING", string)]);
        assert_eq!(connection.azure(), Ok(vec![(Azure::AccessKey, "a2V5==".into())]));
        assert_eq!(connection.azure_endpoint(), Ok(Some("https://acme.blob.core.example".into())));
        let sas = secret(&[("AZURE_STORAGE_SAS_TOKEN", "?sv=1&sig=x\n")]);
        assert_eq!(sas.azure(), Ok(vec![(Azure::SasKey, "?sv=1&sig=x".into())]));
        let json = r#"{"type": "service_account", "private_key": "a=="}"#;
        assert_eq!(secret(&[("note", "x"), ("gcsCredentials", json)]).google(), Ok(json));
    }

    #[test]
    fn a_secret_without_usable_entries_is_an_error_that_shows_no_value() {
        for entries in [
            &[][..],
            &[("AWS_ACCESS_KEY_ID", "hunter2")],
            &[("AWS_ACCESS_KEY_ID", "hunter2"), ("AWS_SECRET_ACCESS_KEY", "\n")],
            &[("AWS_ACCESS_KEY_ID", "hunter2\nx"), ("AWS_SECRET_ACCESS_KEY", "hunter2")],
            &[("AZURE_STORAGE_ACCOUNT", "hunter2"), ("AZURE_CLIENT_ID", "hunter2")],
            &[("key.json", r#"{"type": "external_account", "audience": "hunter2"}"#)],
        ] {
            let secret = secret(entries);
            for error in [secret.s3().unwrap_err(), secret.google().unwrap_err(), secret.azure().unwrap_err()] {
                let text = error.to_string();
                assert!(text.contains("credentialsSecret") && !text.contains("hunter2"), "{text}");
            }
        }
    }
}

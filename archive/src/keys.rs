//! The age identities that a Secret holds.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, pq, x25519};

use crate::{Entries, Error, Result};

const MOST: usize = 16;
const REMEDY: &str = "Make a key with `age-keygen -o key.txt`, store it with `kubectl create secret generic NAME \
                      --from-file=key.txt`, and keep a copy outside the cluster";

/// All of an X25519 public key. A post-quantum one is far longer.
const NAME_CHARACTERS: usize = 62;

struct Key {
    identity: Box<dyn age::Identity + Send + Sync>,
    recipient: Box<dyn age::Recipient + Send + Sync>,
    post_quantum: bool,
}

impl Key {
    /// With its name, which is the start of its public key.
    fn parse(text: &str) -> Option<(String, Self)> {
        let (public, key) = if let Ok(identity) = text.parse::<pq::Identity>() {
            let recipient = Box::new(identity.to_public());
            (recipient.to_string(), Self { identity: Box::new(identity), recipient, post_quantum: true })
        } else {
            let identity: x25519::Identity = text.parse().ok()?;
            let recipient = Box::new(identity.to_public());
            (recipient.to_string(), Self { identity: Box::new(identity), recipient, post_quantum: false })
        };
        Some((public.chars().take(NAME_CHARACTERS).collect(), key))
    }
}

/// By name. With none, nothing is encrypted.
#[derive(Default)]
pub struct Keys(BTreeMap<String, Key>);

impl Keys {
    /// Entries that hold no identity, such as public keys, are passed over. A mangled identity is not.
    pub fn parse(entries: &Entries) -> Result<Self> {
        let mut keys = BTreeMap::new();
        for (name, value) in entries {
            let text = String::from_utf8_lossy(value);
            let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
            let words = lines.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '-'));
            let is_key = |word: &String| word.starts_with("AGE-SECRET-KEY-") || word.starts_with("AGE-PLUGIN-");
            for word in words.map(str::to_ascii_uppercase).filter(is_key) {
                let (public, key) = Key::parse(&word).ok_or_else(|| {
                    Error::Invalid(format!(
                        "the entry {name} of encryptionSecret holds a key that is cut short, altered or for a \
                         plugin. Put back the original, or remove it. {REMEDY}"
                    ))
                })?;
                keys.insert(public, key);
            }
        }
        match keys.len() {
            0 => Err(Error::Invalid(format!(
                "encryptionSecret holds no age identity (AGE-SECRET-KEY-1...), and a passphrase or a public key \
                 will not do. {REMEDY}"
            ))),
            1..=MOST => Ok(Self(keys)),
            _ => Err(Error::Invalid(format!("encryptionSecret holds more than {MOST} keys. Remove the oldest"))),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of all that can decrypt.
    pub fn names(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// The names of those that are encrypted to.
    pub fn recipients(&self) -> Vec<String> {
        self.strongest().map(|(name, _)| name.clone()).collect()
    }

    /// age does not mix the two kinds, since the weaker would undo the stronger.
    fn strongest(&self) -> impl Iterator<Item = (&String, &Key)> {
        let post_quantum = self.0.values().any(|key| key.post_quantum);
        self.0.iter().filter(move |(_, key)| key.post_quantum == post_quantum)
    }

    pub fn encrypt<W: Write>(&self, output: W) -> io::Result<StreamWriter<W>> {
        Encryptor::with_recipients(self.strongest().map(|(_, key)| &*key.recipient as &dyn age::Recipient))
            .map_err(|_| io::Error::other("the keys cannot be used together"))?
            .wrap_output(output)
    }

    pub fn decrypt<'a>(&self, object: &str, input: &'a [u8]) -> Result<impl Read + use<'a>> {
        let identities = self.0.values().map(|key| &*key.identity as &dyn age::Identity);
        Decryptor::new_buffered(input).and_then(|header| header.decrypt(identities)).map_err(|error| match error {
            DecryptError::NoMatchingKeys => Error::WrongKey { object: object.to_owned() },
            _ => Error::damaged(object, "its age header cannot be read"),
        })
    }
}

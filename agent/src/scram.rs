//! SCRAM verifiers, by RFC 5802, as PostgreSQL makes them.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac, pbkdf2};
use stringprep::tables;
use unicode_normalization::UnicodeNormalization;

const PREFIX: &str = "SCRAM-SHA-256$";
const ITERATIONS: NonZeroU32 = NonZeroU32::MIN.saturating_add(4095);
/// Any role can store a verifier for itself, and checking one takes as long as it says.
const MOST_ITERATIONS: u32 = 1 << 16;

pub fn verifier(password: &[u8]) -> String {
    derive(password, ITERATIONS, &rand::random::<[u8; 16]>())
}

pub fn verifies(verifier: &str, password: &[u8]) -> bool {
    let again = || {
        let (iterations, salt) = verifier.strip_prefix(PREFIX)?.split_once('$')?.0.split_once(':')?;
        let iterations = iterations.parse::<NonZeroU32>().ok().filter(|count| count.get() <= MOST_ITERATIONS)?;
        Some(derive(password, iterations, &STANDARD.decode(salt).ok()?))
    };
    again().is_some_and(|again| again == verifier)
}

fn derive(password: &[u8], iterations: NonZeroU32, salt: &[u8]) -> String {
    let prepared = str::from_utf8(password).ok().and_then(prepare);
    let (password, mut salted) = (prepared.as_deref().map_or(password, str::as_bytes), [0; 32]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, password, &mut salted);
    let key = |name: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &salted), name.as_bytes());
    let (stored, server) = (digest::digest(&digest::SHA256, key("Client Key").as_ref()), key("Server Key"));
    let [salt, stored, server] = [salt, stored.as_ref(), server.as_ref()].map(|bytes| STANDARD.encode(bytes));
    format!("{PREFIX}{iterations}:{salt}${stored}:{server}")
}

/// SASLprep as libpq has it. Unlike the RFC and `stringprep::saslprep`, it checks the characters before it normalizes
/// them. None for a password that is used as it is.
fn prepare(password: &str) -> Option<String> {
    const PROHIBITED: [fn(char) -> bool; 9] = [
        tables::ascii_control_character,
        tables::non_ascii_control_character,
        tables::private_use,
        tables::non_character_code_point,
        tables::inappropriate_for_plain_text,
        tables::inappropriate_for_canonical_representation,
        tables::change_display_properties_or_deprecated,
        tables::tagging_character,
        tables::unassigned_code_point,
    ];
    let spaced = password.chars().map(|c| if tables::non_ascii_space_character(c) { ' ' } else { c });
    let mapped: String = spaced.filter(|c| !tables::commonly_mapped_to_nothing(*c)).collect();
    let right_to_left = tables::bidi_r_or_al;
    let keeps_direction = !mapped.contains(right_to_left)
        || !mapped.contains(tables::bidi_l) && mapped.starts_with(right_to_left) && mapped.ends_with(right_to_left);
    let is_allowed = !mapped.is_empty() && keeps_direction && !PROHIBITED.iter().any(|table| mapped.contains(*table));
    is_allowed.then(|| mapped.nfkc().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_fits_its_own_password_only() {
        for password in ["plain", "so\u{ad}ft", "\u{7}"].map(str::as_bytes) {
            for made in [verifier(password), postgres_protocol::password::scram_sha_256(password)] {
                assert_eq!([password, b"other"].map(|attempt| verifies(&made, attempt)), [true, false]);
                assert!(!verifies(&made.replace("$4096:", "$2000000000:"), password));
            }
        }
        assert!(!verifies("md5abc", b""));
    }
}

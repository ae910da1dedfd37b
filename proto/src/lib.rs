//! The gRPC services of the agent and the runner, generated from `howdah/v1/*.proto`.

use rustls::NamedGroup;
use rustls::crypto::CryptoProvider;

tonic::include_proto!("howdah.v1");

/// Call this first in `main`, before any thread starts, in every binary that resolves names.
///
/// A static glibc has the `files` and `dns` resolvers built in. It would load any other that the image's
/// `nsswitch.conf` names, and a second libc with it.
pub fn use_builtin_resolvers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both arguments are NUL-terminated and static.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Chooses the cryptography behind every TLS connection of this process. Later calls do nothing.
pub fn install_crypto() {
    let _already_installed = crypto().install_default();
}

/// ring's, with P-256 offered first. Every PostgreSQL accepts that, while X25519 would cost a second round trip before 18.
pub fn crypto() -> CryptoProvider {
    // The provider is deprecated for lacking post-quantum key exchange. It is the one that links statically with no C toolchain beyond cc.
    #[allow(deprecated)]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::secp256r1);
    provider
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_fast_curve_is_offered_first_and_the_others_too() {
        let groups = super::crypto().kx_groups;
        assert_eq!((groups[0].name(), groups.len()), (rustls::NamedGroup::secp256r1, 3));
    }
}

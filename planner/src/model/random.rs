//! What must be new or secret. The planner has no random source of its own.

pub trait Random: Sync {
    fn number(&self) -> u64;
    /// 32 letters and digits.
    fn password(&self) -> String;
    /// An ECDSA key on P-256. With P-384, a handshake takes several times as long.
    fn key(&self) -> Result<rcgen::KeyPair, rcgen::Error>;
}

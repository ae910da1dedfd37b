//! Why a restore does not go on. Each reason names the remedy.

use howdah_crds::restore::RestorePlan;
use howdah_crds::text;

pub enum Halt {
    Wait(String),
    /// For good, and before anything has been changed.
    Refuse(String),
}

pub fn fits(found: &RestorePlan, volume_bytes: u64, remedy: &str) -> Result<(), Halt> {
    let needed = found.needed_bytes.unsigned_abs();
    if needed <= volume_bytes {
        return Ok(());
    }
    let (needed, size) = (text::size(needed), text::size(volume_bytes));
    Err(Halt::Refuse(format!("The restore needs {needed}, and a volume has {size}. {remedy}.")))
}

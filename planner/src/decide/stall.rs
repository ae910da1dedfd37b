//! What only a person can put right.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stall {
    pub reason: StallReason,
    pub message: String,
}

/// The gravest comes first, and gives the condition its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StallReason {
    DataLost,
    LastCopy,
    ConflictingData,
    ForeignData,
    NewerRecord,
    NameTaken,
    InvalidSpec,
    EditNotApplied,
    KeepsFailing,
    WriteRefused,
    CannotStart,
    Unschedulable,
    CannotSwitchOver,
    CannotUpgrade,
}

impl StallReason {
    pub fn because(self, message: impl Into<String>) -> Stall {
        Stall { reason: self, message: message.into() }
    }
}

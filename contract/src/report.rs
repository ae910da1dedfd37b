//! What an agent says of its instance, generated from `howdah/report/v1/report.proto`.

include!(concat!(env!("OUT_DIR"), "/howdah.report.v1.rs"));

impl LogicalSlot {
    /// On a standby: a consumer could resume from this slot after a failover.
    pub fn is_usable_copy(&self) -> bool {
        self.failover && self.state() != SlotState::Lost
    }
}

impl Problem {
    /// The path of the field that is to be corrected, such as `spec.image`.
    pub fn field(&self) -> Option<&str> {
        let (path, _) = self.message.split_once(':')?;
        (self.kind() == ProblemKind::BadSpec).then_some(path)
    }
}

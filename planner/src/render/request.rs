//! The writes to the status of a PostgresBackup or a PostgresRestore. Its Job writes there too, so each is conditional.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use super::object::Object;
use super::patch;
use super::plan::{Step, Write};
use crate::model::request::Request;

const MAX_MESSAGE_BYTES: usize = 2048;

pub struct StatusUpdate<'a> {
    request: &'a Request,
    wanted: Object,
}

impl<'a> StatusUpdate<'a> {
    pub fn of(request: &'a Request) -> Self {
        Self { request, wanted: Object::edit(request.key.clone()) }
    }

    pub fn set(self, field: &str, value: impl Serialize) -> Self {
        Self { wanted: self.wanted.with(&["status", field], value), ..self }
    }

    pub fn message(self, message: &str) -> Self {
        self.set("message", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)])
    }

    pub fn step(self) -> Option<Step> {
        Some(Step::new(
            self.request.key.clone(),
            Write::Status(patch::conditional(&self.wanted, self.request.stored())?),
        ))
    }
}

impl Request {
    pub fn say(&self, message: &str) -> Option<Step> {
        StatusUpdate::of(self).message(message).step()
    }

    pub(super) fn enter(&self, phase: impl Serialize, message: &str) -> Option<Step> {
        StatusUpdate::of(self).set("phase", phase).message(message).step()
    }

    pub(super) fn finish(&self, phase: impl Serialize, message: &str, now: Timestamp) -> Option<Step> {
        StatusUpdate::of(self).set("phase", phase).message(message).set("finished", Time(now)).step()
    }
}

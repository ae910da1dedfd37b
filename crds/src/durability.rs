//! What a commit waits for. The spec asks for it, and the status shows it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Durability {
    Strict,
    Available,
    Async,
}

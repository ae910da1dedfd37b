//! Pod templates. They come before the decisions, which must know whether a spec is valid and a pod is outdated.
//!
//! Each has three [`layers`]: Howdah's defaults, the user's template, and the essentials, which that must leave alone.

mod checks;
pub mod identity;
pub mod instance_pod;
pub mod job_pod;
mod layers;
pub mod merge;
pub mod parts;
pub mod pooler_pod;
pub mod pull_pod;
mod resources;

use howdah_contract::flaws::Flaws;
use howdah_contract::job::Task;

use self::instance_pod::Strictness;
use crate::model::instance::Instance;
use crate::model::view::View;

/// Whether the spec's pod templates can be merged into Howdah's.
pub fn check(view: &View) -> Result<(), Flaws> {
    // Under a name that no instance has, a template cannot pass by repeating what Howdah sets for one of them.
    instance_pod::template(view, &Instance::of(view.snapshot, 0), Strictness::default())?;
    view.settings.pooler.iter().try_for_each(|pooler| pooler_pod::template(view, pooler).map(drop))?;
    view.settings.backup.iter().try_for_each(|backup| job_pod::template(view, backup, Task::Verify).map(drop))
}

//! Restores, in place and into a new cluster. Nothing is changed until a Job has found the target in the repository.

mod halt;
pub mod in_place;
mod into;
pub mod repeats;
pub mod requests;
pub mod set_aside;

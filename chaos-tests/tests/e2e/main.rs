//! Howdah on the lab, as a user meets it. Run these with `./dev test e2e [FILTER]` and `./dev chaos tests`.
//!
//! No test asserts how fast something is; `./dev bench` does that.

mod applications;
mod backups;
mod changes;
mod disks;
mod faults;
mod fields;
mod first_day;
mod harness;
mod lab;
mod long;
mod plugin;
mod requests;
mod resetter;
mod restores;
mod roles;
mod slots;
mod upkeep;
mod validation;

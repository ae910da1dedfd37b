//! The ways to install Howdah, as Helm, Kustomize and Argo CD's Lua read them. `./dev test unit` provides those.
#![cfg(test)]

mod chart;
mod health;
mod manifests;
mod tools;

#[allow(dead_code, reason = "the tests of plans use the rest")]
#[path = "../../../planner/tests/plans/live.rs"]
mod live;
#[allow(dead_code, reason = "the tests of plans use the rest")]
#[path = "../../../planner/tests/plans/stage.rs"]
mod stage;
#[allow(dead_code, reason = "the tests of plans use the rest")]
#[path = "../../../planner/tests/plans/world.rs"]
mod world;

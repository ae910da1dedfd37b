//! The tests that would take `./dev test` beyond its time. `./dev chaos tests` runs them.

mod changes;
mod chaos;
mod durability;
mod faults;
mod in_place;
mod major;
mod replacement;

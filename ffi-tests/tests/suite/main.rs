//! Tests of the release library through its C ABI. `docs/testing.md` gives an overview.

mod arguments;
mod builtins;
mod clients;
mod corpus;
mod exports;
mod extras;
mod failures;
mod family;
mod gpu;
mod groups;
mod guest;
mod harness;
mod language;
mod lifecycle;
mod logging;
mod memory;
mod network;
mod plans;
mod programs;
mod properties;
mod registry;
mod scale;
mod selection;
mod sizes;
mod startup;
mod transfers;

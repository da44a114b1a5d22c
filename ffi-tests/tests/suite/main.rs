//! Tests of the release library through its C ABI. `docs/internals/testing.md` gives an overview.
//!
//! Collective libraries are known to fail their users in these ways. A change must keep each row's
//! tests.
//!
//! | Failure | Tests |
//! |---|---|
//! | Ranks make different calls, or choose different algorithms | `mismatches`, `settings`, `gpu::numbering` |
//! | A rank dies, stops or is cut off, and nobody says which | `failures`, `network::namespaces`, `gpu::faults` |
//! | Ranks wait for one that has left or was refused a call | `departures`, `refusals` |
//! | An abort hangs, or a kernel writes after it | `lifecycle`, `gpu::abort`, `gpu::registered` |
//! | A stream goes on past a failed call | `gpu::holding` |
//! | Init never ends, or strangers disturb it | `lifecycle`, `startup` |
//! | Shared memory runs short or is left behind | `limits` |
//! | A link connects but carries nothing | `gpu::links`, `network::plugins` |
//! | Communicators are heavy | `scale` |
//! | A symbol is missing | `exports` |
//! | Ranks that share a GPU hold each other up | `gpu::sharing` |
//! | Sizes pass 32 bits, or buffers are unaligned | `sizes`, `properties` |
//! | Sums change with size or rank, or halves overflow | `numbers` |
//! | LL128 meets stores that tear | `gpu::ordering` |
//! | A graph replays stale data, or a call reads freed memory | `gpu::graphs`, `gpu::freed` |
//! | A plan is silently unused, or fails at some size | `plans`, `corpus` |
//! | The program's signals, forks or exit are disturbed | `signals`, `process`, `loans` |

mod arguments;
mod builtins;
mod campaign;
mod clients;
mod containers;
mod corpus;
mod departures;
mod docs;
mod exports;
mod extras;
mod failures;
mod family;
mod float_mode;
mod gpu;
mod groups;
mod harness;
mod language;
mod launchers;
mod lifecycle;
mod limits;
mod loans;
mod logging;
mod memcheck;
mod memory;
mod mismatches;
mod network;
mod numa;
mod numbers;
mod one_sided;
mod operations;
mod overlaps;
mod plans;
mod process;
mod programs;
mod properties;
mod refusals;
mod registry;
mod requests;
mod sandbox;
mod scale;
mod selection;
mod settings;
mod signals;
mod sizes;
mod stalls;
mod startup;
mod trace;
mod transfers;
mod windows;

//! Links between ranks that share no memory. `docs/internals/network.md` describes them.

mod attachment;
mod check;
mod choice;
mod demand;
mod link;
mod net;
mod network;
mod pages;
mod path;
mod plugin;
mod relay;
mod ring;
mod tcp;

pub use check::{Fault, Finding, Report, check};
pub use choice::{start_vendors, survey};
pub use net::{Endpoint, Memory, Nic, RecvComm, SendComm, Span};
pub use network::{Connected, End, EnterContext, Gpu, Network};
pub use pages::Pages;
pub use path::CHANNEL_PERIOD;
pub use plugin::report_unloaded;
pub use relay::Traffic;
pub use ring::{Ring, Slots};
pub use tcp::is_tcp;

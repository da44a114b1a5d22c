//! How many streams an interface's links have, and how they share its port.
//!
//! Within a subnet the round trip is short and the port is the bottleneck, so a link needs only to keep
//! that busy. Nothing is known of a path through a router or a tunnel, so it gets the system's choices.

use oxccl_socket::FlowControl;

use super::MAX_STREAMS;

/// This many streams get past the limit that clouds put on one flow.
const USUAL_STREAMS: usize = 4;
/// One stream fills a port of this speed. More would only compete, and a message waits for its slowest piece.
const STREAM_MEGABITS: u32 = 2500;
/// Large jobs get fewer streams, so that one with a link to every rank stays near this many sockets.
const SOCKET_BUDGET: usize = 256;
/// Up to this speed, the kernel's buffers would hold a good part of a large call. A link whose data is
/// ready early then runs far ahead, at the cost of the links that others wait for.
const SLOW_MEGABITS: u32 = 1000;
/// So such a port's links ask for a buffer of 5 ms, which the kernel doubles.
const BUFFER_BYTES_PER_MEGABIT: usize = 625;
const LEAST_BUFFER_BYTES: usize = 128 << 10;

/// Where an interface's links lead.
#[derive(Clone, Copy)]
pub enum Extent {
    Loopback,
    Subnet { megabits: u32 },
    Beyond,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    pub streams: usize,
    pub flow_control: FlowControl,
}

impl Tuning {
    /// Settings may have asked for a number of `streams`.
    pub fn new(extent: Extent, ranks: u32, streams: Option<usize>) -> Self {
        let (useful, receive_bytes) = match extent {
            Extent::Loopback => (1, None),
            Extent::Subnet { megabits } => {
                let bytes = (megabits as usize * BUFFER_BYTES_PER_MEGABIT).max(LEAST_BUFFER_BYTES);
                (
                    megabits.div_ceil(STREAM_MEGABITS) as usize,
                    (megabits <= SLOW_MEGABITS).then_some(bytes),
                )
            }
            Extent::Beyond => (USUAL_STREAMS, None),
        };
        let usual = useful.min(USUAL_STREAMS).min(SOCKET_BUDGET / ranks as usize);
        // BBR paces a stream at the rate that it has lately had, and keeps little in flight. One that has
        // waited for another, or whose acknowledgements queue behind data, then leaves its port idle.
        let avoids_bbr = !matches!(extent, Extent::Beyond);
        Self {
            streams: streams.unwrap_or(usual).clamp(1, MAX_STREAMS),
            flow_control: FlowControl { avoids_bbr, receive_bytes },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_links_within_a_subnet_are_fitted_to_their_port() {
        let of = |extent| {
            let Tuning { streams, flow_control } = Tuning::new(extent, 2, None);
            (streams, flow_control.avoids_bbr, flow_control.receive_bytes)
        };
        assert_eq!(of(Extent::Subnet { megabits: 400 }), (1, true, Some(250_000)));
        assert_eq!(of(Extent::Subnet { megabits: 5000 }), (2, true, None));
        assert_eq!(of(Extent::Subnet { megabits: 400_000 }), (4, true, None));
        assert_eq!(of(Extent::Loopback), (1, true, None));
        assert_eq!(of(Extent::Beyond), (4, false, None));
        assert_eq!(Tuning::new(Extent::Beyond, 1000, None).streams, 1);
        assert_eq!(Tuning::new(Extent::Loopback, 1000, Some(6)).streams, 6);
    }
}

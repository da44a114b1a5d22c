//! Binds windows to a multicast object, so that the switch sums them where they are.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Voted, pages_around, passed, share, vote};
use crate::base::error::{Code, Error};
use crate::control::Peers;
use crate::cuda::abi::Address;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::multicast::{Binding, Multicast};
use crate::cuda::retire::Holdings;

/// The object takes only addresses until memory is bound to it.
const OBJECT_BYTES: usize = 128 << 30;

/// A part of a window that all ranks have bound.
#[derive(Clone)]
pub struct Bound {
    pub binding: Arc<Binding>,
    /// These are the rank's own addresses of it.
    pub pages: Range<Address>,
}

/// Where the switch finds a buffer.
#[derive(Clone, Copy)]
pub struct Location {
    pub address: Address,
    /// This is never zero. It is equal on all ranks only if the buffers are at one place in one window.
    pub position: u64,
}

impl Bound {
    pub fn locate(&self, buffer: &Range<Address>) -> Option<Location> {
        (self.pages.start <= buffer.start && buffer.end <= self.pages.end).then(|| {
            let offset = self.binding.offset() as u64 + (buffer.start - self.pages.start);
            Location {
                address: self.binding.multicast.mapping.address + offset,
                position: offset + 1,
            }
        })
    }
}

/// The object that a communicator's windows share. An empty binding holds it until it is retired.
#[derive(Default)]
pub struct WindowObject(Mutex<Holdings>);

impl WindowObject {
    /// Collective. Binds as much of a `window` as all ranks have. It lies in `pieces` of cuMem memory.
    pub fn bind(
        &self,
        device: Device,
        window: Range<Address>,
        pieces: impl Iterator<Item = Range<Address>>,
        peers: &mut Peers,
    ) -> Voted<Bound> {
        let pages = pages_around(&window, peers.ranks());
        let pages = passed!(vote(peers, pages));
        let multicast = passed!(self.multicast(device, peers));
        // Ranks deregister by themselves, so each has its own idea of what is free.
        let all =
            peers.all_gather(&(multicast.end_of_bound(), (pages.end - pages.start) as usize))?;
        let offset = all.iter().map(|it| it.0).max().unwrap_or(0);
        let bytes = all.iter().map(|it| it.1).min().unwrap_or(0);
        if offset + bytes > OBJECT_BYTES {
            return Ok(Err(Error::new(Code::InvalidUsage, "the multicast object is full")));
        }
        let pages = pages.start..pages.start + bytes as u64;
        let binding = Binding::new(multicast, offset..offset + bytes);
        let within = pieces.map(|it| it.start.max(pages.start)..it.end.min(pages.end));
        let bound = binding.bind(within.filter(|it| !it.is_empty()));
        vote(peers, bound.map(|()| Bound { binding: binding.into(), pages }))
    }

    fn multicast(&self, device: Device, peers: &mut Peers) -> Voted<Arc<Multicast>> {
        let bound = &mut self.0.lock().0.bound;
        if bound.is_empty() {
            bound.push(Binding::new(passed!(share(device, OBJECT_BYTES, peers)), 0..0).into());
        }
        Ok(Ok(bound[0].multicast.clone()))
    }
}

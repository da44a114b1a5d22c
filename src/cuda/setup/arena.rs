//! Gives a rank's device memory back for a while.
//!
//! Its addresses are kept and its contents wait in host memory, so graphs stay valid and messages
//! that are in a link are not lost. That takes cuMem; without it, the memory stays.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use crate::base::error::{Result, fail};
use crate::control::Peers;
use crate::cuda::abi::Address;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::{DeviceMemory, Sharing};
use crate::cuda::driver::stream::PrivateStream;

/// A rank's bytes of GPU memory.
#[derive(Clone, Copy, Default)]
pub struct MemoryUse {
    pub suspendable: usize,
    pub persistent: usize,
}

/// One allocation of this rank, and the ones that its peers made at the same time. The executor's
/// holdings keep them all alive.
pub struct Arena {
    own: Weak<DeviceMemory>,
    sharing: Sharing,
    /// Each peer's rank and memory, and whether it is in this process and so owns the mapping.
    peers: Vec<(u32, Weak<DeviceMemory>, bool)>,
    /// The contents, while it is suspended.
    saved: Vec<u8>,
}

impl Arena {
    pub fn new(own: &Arc<DeviceMemory>, sharing: Sharing) -> Self {
        Self { own: Arc::downgrade(own), sharing, peers: Vec::new(), saved: Vec::new() }
    }

    pub fn add_peer(&mut self, peer: u32, memory: &Arc<DeviceMemory>, in_this_process: bool) {
        self.peers.push((peer, Arc::downgrade(memory), in_this_process));
    }

    pub fn own(&self) -> Arc<DeviceMemory> {
        held(&self.own)
    }

    /// Where this rank's GPU finds a peer's allocation, if it has mapped that.
    pub fn address_of(&self, peer: u32) -> Option<Address> {
        self.peers.iter().find(|known| known.0 == peer).map(|known| held(&known.1).address)
    }

    /// Gives the device of a peer in this process whose memory this rank has mapped.
    pub fn device_of(&self, peer: u32) -> Option<Device> {
        self.peers
            .iter()
            .find(|known| known.0 == peer && known.2)
            .map(|known| held(&known.1).device)
    }

    /// No kernel of any rank is running.
    pub fn suspend(&mut self, device: Device) -> Result<()> {
        if !self.sharing.is_virtual {
            return Ok(());
        }
        let (_entered, own) = (device.enter()?, self.own());
        if self.saved.try_reserve_exact(own.bytes).is_err() {
            fail!(System, "cannot allocate {} bytes of host memory", own.bytes);
        }
        self.saved.resize(own.bytes, 0);
        PrivateStream::new(device)?.stream.read(own.address, &mut self.saved)?;
        self.peers.iter().filter(|peer| !peer.2).try_for_each(|peer| held(&peer.1).detach())?;
        own.detach()
    }

    /// Collective.
    pub fn resume(&mut self, device: Device, peers: &mut Peers) -> Result<()> {
        if !self.sharing.is_virtual {
            return Ok(());
        }
        let (_entered, own) = (device.enter()?, self.own());
        let (file, saved) = (own.commit(self.sharing)?, std::mem::take(&mut self.saved));
        // SAFETY: the memory is new, and no peer has it yet.
        unsafe { PrivateStream::new(device)?.stream.write(own.address, &saved) }?;
        let files = peers.all_gather_fds(file.as_ref().map(OwnedFd::as_fd))?;
        self.peers.iter().try_for_each(|(peer, memory, in_this_process)| {
            match &files[*peer as usize] {
                _ if *in_this_process => held(memory).open_to(device),
                Some(file) => held(memory).import(file),
                None => fail!(Internal, "rank {peer} sent no handle for its GPU memory"),
            }
        })
    }
}

fn held(memory: &Weak<DeviceMemory>) -> Arc<DeviceMemory> {
    memory.upgrade().expect("an executor's holdings outlive its arenas")
}

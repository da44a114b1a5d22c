//! Sets up the links within a host: allocates this rank's inboxes, maps the peers' and proves each mapping.
//!
//! A pair of ranks whose mapping cannot be made or proved falls back to host memory or the network.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::Zeroable;
use oxccl_plan::Protocol;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::arena::Arena;
use super::layout::{self, Inbox, Lane, LinkSet, Sizes};
use crate::base::error::{Result, fail};
use crate::base::mapping::MAP_ALIGNMENT;
use crate::base::transfer::Direction;
use crate::control::Peers;
use crate::cuda::abi::{Address, PeerMem, Port, WORD_BYTES};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::host_memory::{HostMemory, Pages};
use crate::cuda::driver::kernels::Kernels;
use crate::cuda::driver::memory::{DeviceMemory, Sharing, Ticket};
use crate::cuda::driver::stream::{PrivateStream, Stream};
use crate::cuda::retire::{Contents, Holdings};
use crate::topology::{Route, Topology};

const ALIGNMENT: usize = 256;

/// Ports, by direction, peer and lane.
type ByLink = FxHashMap<(Direction, u32, Lane), Address>;

/// This rank's ends of its links.
#[derive(Default)]
pub struct Ports {
    by_link: ByLink,
    /// The links of all ranks that plans have asked for, so that all agree on what is missing.
    pub particular: BTreeSet<(u32, u32, Lane)>,
    /// This holds a `PeerMem` for each rank. It is zero if the ranks can run only steps.
    pub peer_mem: Address,
    /// These are the records at that address.
    pub peers: Vec<PeerMem>,
    /// The allocations in which the ports and their links lie.
    pub arenas: Vec<Arena>,
    /// The routes of the links that init made. Those that a plan adds later may take a detour.
    pub routes: Vec<Route>,
}

impl Ports {
    /// Has `make` supply the port, unless there is one.
    #[inline]
    pub fn ensure(
        &mut self,
        key: (Direction, u32, Lane),
        make: impl FnOnce() -> Result<Address>,
    ) -> Result<()> {
        if let Entry::Vacant(place) = self.by_link.entry(key) {
            place.insert(make()?);
        }
        Ok(())
    }

    pub fn find(&self, direction: Direction, peer: u32, lane: Lane) -> Result<Address> {
        match self.by_link.get(&(direction, peer, lane)) {
            Some(&port) => Ok(port),
            None => fail!(Internal, "there is no {direction:?} link with rank {peer} on {lane:?}"),
        }
    }
}

/// What each rank tells the others about its memory.
#[derive(Serialize, Deserialize)]
struct Offer {
    ticket: Ticket,
    /// Where each local rank's inbox starts, in device or in host memory as its route demands.
    offsets: Vec<u64>,
}

/// This rank and one peer. Addresses are as this rank's GPU sees them.
struct Pair {
    peer: u32,
    route: Route,
    ours: Inbox,
    theirs: Inbox,
    our_address: Address,
    their_address: Address,
    /// Where the processor finds our inbox, if that is in host memory.
    our_pages: Option<(Arc<Pages>, usize)>,
    /// Why the route does not work, if this rank has found that it does not.
    fault: Option<String>,
}

/// What setting up links takes.
pub struct Connector<'a> {
    pub device: Device,
    pub kernels: &'a Kernels,
    pub topology: &'a mut Topology,
    pub sizes: &'a Sizes,
    pub held: &'a mut Holdings,
    pub ports: &'a mut Ports,
}

impl Connector<'_> {
    /// Collective. Makes one device allocation, which starts with `private_bytes` for the caller,
    /// and gives its address. The first `zeroed_bytes` of those are zeros.
    pub fn connect(
        &mut self,
        peers: &mut Peers,
        links: LinkSet,
        private_bytes: usize,
        zeroed_bytes: usize,
    ) -> Result<Address> {
        let _entered = self.device.enter()?;
        let private = PrivateStream::new(self.device)?;
        let stream = private.stream;
        let peer_mem_offset = private_bytes.next_multiple_of(ALIGNMENT);
        let records = if links.has_recv_mem { self.topology.routes.len() } else { 0 };
        let ports_offset =
            (peer_mem_offset + records * size_of::<PeerMem>()).next_multiple_of(ALIGNMENT);
        // Each turn but the last moves at least one pair to its detour.
        loop {
            let (mut pairs, mut attempt) = (self.pairs(&links), Holdings::default());
            let ports: usize =
                pairs.iter().map(|p| p.ours.incoming.len() + p.ours.outgoing.len()).sum();
            let reserved = ports_offset + ports * size_of::<Port>();
            let arena = self.share_memory(peers, &mut pairs, reserved, &mut attempt.0)?;
            let base = arena.own().address;

            let on_device = pairs.iter().filter(|pair| pair.route != Route::Host);
            let zeroed = on_device.map(|pair| (pair.our_address, pair.ours.zeroed_bytes));
            for (address, bytes) in zeroed.chain([(base, zeroed_bytes)]).filter(|r| r.1 > 0) {
                // SAFETY: the range is in the new allocation, which no peer writes before `prove`.
                unsafe { stream.zero(address, bytes) }?;
            }
            let by_link = self.write_ports(stream, base + ports_offset as u64, &pairs)?;
            if links.has_recv_mem {
                self.write_peer_mem(stream, base + peer_mem_offset as u64, &pairs)?;
            }
            self.prove(peers, stream, &mut pairs)?;
            if !self.fall_back(peers, &pairs)? {
                if links.has_recv_mem {
                    self.ports.peer_mem = base + peer_mem_offset as u64;
                }
                if self.ports.arenas.is_empty() {
                    self.ports.routes.clone_from(&self.topology.routes);
                }
                self.held.absorb(attempt);
                self.ports.by_link.extend(by_link);
                self.ports.particular.extend(links.particular);
                self.ports.arenas.push(arena);
                return Ok(base);
            }
        }
    }

    fn pairs(&self, links: &LinkSet) -> Vec<Pair> {
        let rank = self.topology.rank;
        let pair = |peer| Pair {
            peer,
            route: self.topology.route(peer),
            ours: Inbox::new(links, self.sizes, rank, peer),
            theirs: Inbox::new(links, self.sizes, peer, rank),
            our_address: 0,
            their_address: 0,
            our_pages: None,
            fault: None,
        };
        let is_mapped = |&peer: &u32| self.topology.route(peer) != Route::Network;
        self.topology.peers().filter(is_mapped).map(pair).collect()
    }

    /// Allocates our inboxes after `reserved` bytes, maps theirs, and fills in both addresses.
    fn share_memory(
        &self,
        peers: &mut Peers,
        pairs: &mut [Pair],
        reserved: usize,
        held: &mut Contents,
    ) -> Result<Arena> {
        let (device, topology) = (self.device, &*self.topology);
        let (mut device_bytes, mut host_bytes) = (reserved.next_multiple_of(ALIGNMENT), 0);
        let mut offsets = vec![0; topology.local.len()];
        for pair in pairs.iter() {
            let (end, alignment) = match pair.route {
                Route::Host => (&mut host_bytes, MAP_ALIGNMENT),
                _ => (&mut device_bytes, ALIGNMENT),
            };
            offsets[topology.place(pair.peer)] = *end as u64;
            *end += pair.ours.bytes.next_multiple_of(alignment);
        }
        let sharing = self.sharing(pairs);
        let (own, ticket, file) =
            DeviceMemory::create(device, device_bytes.max(ALIGNMENT), sharing)?;
        let (device_base, rank) = (own.address, topology.rank as usize);
        let mut arena = Arena::new(&own, sharing);
        held.owned.push(own);
        let host =
            (host_bytes > 0).then(|| HostMemory::create(device, host_bytes, topology.numa_node));
        let (host, host_file) = host.transpose()?.unzip();
        let own_host = host.as_ref().map(|host| (host.address, host.pages.clone()));
        held.pinned.extend(host);
        tracing::info!(
            "rank {rank} takes {} KiB of GPU memory and {} KiB of pinned host memory",
            device_bytes >> 10,
            host_bytes >> 10
        );

        let offers = peers.all_gather(&Offer { ticket, offsets })?;
        let mut files = peers.all_gather_fds(file.as_ref().map(OwnedFd::as_fd))?;
        let host_files = peers.all_gather_fds(host_file.as_ref().map(OwnedFd::as_fd))?;
        for pair in pairs {
            let peer = pair.peer as usize;
            let (ours, theirs) = (
                offers[rank].offsets[topology.place(pair.peer)],
                offers[peer].offsets[topology.place(topology.rank)],
            );
            if pair.route == Route::Host {
                let (Some(file), Some((host_base, pages))) = (&host_files[peer], &own_host) else {
                    fail!(Internal, "rank {peer} sent no host memory");
                };
                let inbox = HostMemory::map(device, file.as_fd(), theirs, pair.theirs.bytes)?;
                (pair.our_address, pair.their_address) = (host_base + ours, inbox.address);
                pair.our_pages = Some((pages.clone(), ours as usize));
                held.pinned.push(inbox);
            } else {
                let (ticket, near) = (&offers[peer].ticket, topology.in_this_process[peer]);
                pair.our_address = device_base + ours;
                match DeviceMemory::map(device, ticket, files[peer].take(), near) {
                    Ok(memory) => {
                        pair.their_address = memory.address + theirs;
                        arena.add_peer(pair.peer, &memory, near);
                        held.mapped.push(memory);
                    }
                    Err(error) => pair.fault = Some(error.to_string()),
                }
            }
        }
        Ok(arena)
    }

    fn sharing(&self, pairs: &[Pair]) -> Sharing {
        let mut mappers = pairs.iter().filter(|pair| pair.route != Route::Host);
        Sharing {
            is_virtual: self.topology.has_virtual_memory,
            is_exported: mappers.any(|pair| !self.topology.in_this_process[pair.peer as usize]),
            allows_rdma: false,
        }
    }

    fn write_ports(&self, stream: Stream, first: Address, pairs: &[Pair]) -> Result<ByLink> {
        let (mut records, mut by_link) = (Vec::new(), ByLink::default());
        for pair in pairs {
            let (ours, theirs) =
                ((&pair.ours, pair.our_address), (&pair.theirs, pair.their_address));
            for (direction, (receiver, receiver_address), (sender, sender_address)) in
                [(Direction::Receive, ours, theirs), (Direction::Send, theirs, ours)]
            {
                for (&(lane, sent, slots), read) in receiver.incoming.iter().zip(&sender.outgoing) {
                    let (sent, read) = (receiver_address + sent, sender_address + read);
                    let (protocol, sends) = (lane.protocol(), direction == Direction::Send);
                    let counted = match protocol {
                        Protocol::Simple => true,
                        Protocol::LL => false,
                        Protocol::LL128 => !pair.route.keeps_lines_whole(),
                    };
                    let address = first + size_of_val(records.as_slice()) as u64;
                    by_link.insert((direction, pair.peer, lane), address);
                    records.push(Port {
                        slots: receiver_address + slots,
                        watched: if sends { read } else { sent },
                        told: if sends { sent } else { read },
                        counted,
                        ..layout::port(self.sizes, self.topology.rank, direction, pair.peer, lane)
                    });
                }
            }
        }
        if records.is_empty() {
            return stream.synchronize().map(|()| by_link);
        }
        // SAFETY: `connect` reserved room for every port.
        unsafe { stream.write(first, bytemuck::cast_slice(&records)) }.map(|()| by_link)
    }

    fn write_peer_mem(&mut self, stream: Stream, first: Address, pairs: &[Pair]) -> Result<()> {
        let mut records = vec![PeerMem::zeroed(); self.topology.routes.len()];
        for Pair { peer, ours, theirs, our_address, their_address, .. } in pairs {
            records[*peer as usize] = PeerMem {
                ours: our_address + ours.recv_mem,
                theirs: their_address + theirs.recv_mem,
            };
        }
        // SAFETY: `connect` reserved room for one for every rank.
        unsafe { stream.write(first, bytemuck::cast_slice(&records)) }?;
        self.ports.peers = records;
        Ok(())
    }

    /// Has a kernel store a word in every peer's inbox, and checks the words that came.
    ///
    /// Some machines report peer access and then lose the stores.
    fn prove(&self, peers: &mut Peers, stream: Stream, pairs: &mut [Pair]) -> Result<()> {
        let rank = self.topology.rank;
        let proof = |from: u32, to: u32| {
            (self.topology.token | 1 << 63) ^ (u64::from(from) << 32 | u64::from(to))
        };
        // Every inbox has been cleared.
        peers.all_gather(&())?;
        for pair in pairs.iter().filter(|pair| pair.fault.is_none()) {
            // SAFETY: an inbox's first word is for this alone.
            unsafe { self.kernels.write(stream, pair.their_address, &[proof(rank, pair.peer)]) }?;
        }
        stream.synchronize()?;
        let unmapped: Vec<Vec<u32>> = peers.all_gather(&faulty(pairs).map(|f| f.0).collect())?;
        for pair in pairs.iter_mut().filter(|pair| !unmapped[pair.peer as usize].contains(&rank)) {
            let (peer, mut word) = (pair.peer, [0; WORD_BYTES]);
            match &pair.our_pages {
                // Relaxed: the peer's kernel ended before the exchange above.
                Some((pages, at)) => word = pages.word(*at).load(Ordering::Relaxed).to_ne_bytes(),
                None => stream.read(pair.our_address, &mut word)?,
            }
            if u64::from_ne_bytes(word) != proof(peer, rank) {
                let lost = format!("what rank {peer}'s GPU stores never reaches rank {rank}");
                if pair.route == Route::Host {
                    fail!(System, "{lost}");
                }
                pair.fault.get_or_insert(lost + "; check the IOMMU and PCIe ACS");
            }
        }
        Ok(())
    }

    /// Sends on its detour each pair in which either rank found a fault. All ranks get
    /// false if there is none.
    fn fall_back(&mut self, peers: &mut Peers, pairs: &[Pair]) -> Result<bool> {
        let rank = self.topology.rank;
        // This also keeps a rank from starting a kernel that waits while another still sets up.
        let faults: Vec<Vec<u32>> = peers.all_gather(&faulty(pairs).map(|f| f.0).collect())?;
        if let Some((_, cause)) = faulty(pairs).next() {
            let lost = &faults[rank as usize];
            let detour = match self.topology.detour {
                Route::Host => "slower host memory",
                _ => "the network",
            };
            tracing::warn!("rank {rank} falls back to {detour} for {lost:?}: {cause}");
        }
        for Pair { peer, fault, .. } in pairs {
            if fault.is_some() || faults[*peer as usize].contains(&rank) {
                self.topology.routes[*peer as usize] = self.topology.detour;
            }
        }
        Ok(faults.iter().any(|peers| !peers.is_empty()))
    }
}

/// Peers, each with what is wrong with the route to it.
fn faulty(pairs: &[Pair]) -> impl Iterator<Item = (u32, &str)> {
    pairs.iter().filter_map(|pair| Some((pair.peer, pair.fault.as_deref()?)))
}

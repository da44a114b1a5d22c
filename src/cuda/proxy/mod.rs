//! Links that cross the network. A kernel uses them like any other, with a proxy thread for the
//! other end.
//!
//! A rank may have thousands of peers and talk to a few, so each end is set up at its first use.

mod backlog;
mod ends;
mod fifo;
mod gpudirect;
mod pool;
mod rails;
mod slabs;
mod thread;

use std::sync::Arc;

use oxccl_plan::{Link, MAX_CHANNELS, Protocol};

use self::fifo::{Buffers, GpuSlots, ProxyFifo};
use self::gpudirect::GpuDirect;
use self::pool::TRANSIT_SLOTS;
use self::rails::Rail;
use self::slabs::Slabs;
use self::thread::Proxy;
use super::abi::{Address, Port, SLOTS, Words};
use super::driver::device::Device;
use super::driver::kernels::Kernels;
use super::driver::memory::{DeviceMemory, Sharing};
use super::driver::nvml;
use super::driver::stream::Stream;
use super::retire::Contents;
use super::sequence::Sequence;
use super::setup::layout::{self, Lane, Sizes};
use super::signals::Signals;
use crate::base::error::{Result, fail};
use crate::base::settings::Settings;
use crate::base::transfer::Direction;
use crate::control::Peers;
use crate::topology::Topology;
use crate::transport::{CHANNEL_PERIOD, EnterContext, Gpu, Network, Nic};

/// The driver's smallest allocation.
const PORT_TABLE_BYTES: usize = 2 << 20;

/// A pool has at most so many slots. That is all that the links to eight peers can use.
const MAX_POOL_SLOTS: u32 = 64;

pub struct Remote {
    /// It is declared first, so that the network's thread outlasts the ends.
    pub proxy: Proxy,
    pub network: Network,
    gpudirect: GpuDirect,
    slabs: Slabs,
    /// The slots that sends share, and those of receives, once there has been one.
    pools: [Option<Buffers>; 2],
    rails: Vec<Rail>,
    rank: u32,
    ranks: u32,
    sizes: Sizes,
    /// The part of the table of ports that has yet to be written.
    table: std::ops::Range<Address>,
    /// The ports that go at its start.
    new_ports: Words,
}

impl Remote {
    /// Collective.
    pub fn open(
        device: Device,
        topology: &Topology,
        peers: &mut Peers,
        settings: &Settings,
        sizes: Sizes,
        signals: &Arc<Signals>,
        held: &mut Contents,
    ) -> Result<Self> {
        let nearest = |nics: &[Nic]| {
            let paths: Vec<_> = nics.iter().map(|nic| nic.pci_path.clone()).collect();
            topology.hardware.nearest_nics(topology.gpu.bus_id, &paths)
        };
        let mut proxy = Proxy::new(signals.clone(), pool_slots(&sizes, peers.ranks()));
        let enter: EnterContext = Box::new(move || Ok(Box::new(device.enter()?)));
        let network = Network::open(
            peers,
            settings,
            Some(Gpu { enter, nearest: &nearest }),
            proxy.delivery(),
        )?;
        let nics: Vec<_> = network.nics().cloned().collect();
        let has_c2c = nvml::has_c2c(topology.gpu.bus_id);
        let gpudirect = GpuDirect::choose(device, has_c2c, &nics[0], nearest(&nics).1, settings);
        tracing::info!("rank {} {gpudirect}", peers.rank());
        proxy.start(device, topology.numa_node)?;

        let (table, ..) = DeviceMemory::create(device, PORT_TABLE_BYTES, Sharing::default())?;
        held.owned.push(table.clone());
        let table = table.address..table.address + PORT_TABLE_BYTES as u64;
        let slabs = Slabs::new(peers.rank(), device, topology.numa_node, &gpudirect, held)?;
        let rails = rails::open(device, topology, network.graph(), &gpudirect, peers, held)?;
        let (rank, ranks, (pools, new_ports)) = (peers.rank(), peers.ranks(), Default::default());
        Ok(Self {
            proxy,
            network,
            gpudirect,
            slabs,
            pools,
            rails,
            rank,
            ranks,
            sizes,
            table,
            new_ports,
        })
    }

    /// Sets up one end, without waiting for the peer, and gives its port. That may be used after
    /// [`Self::write_ports`].
    pub fn add_end(
        &mut self,
        direction: Direction,
        peer: u32,
        lane: Lane,
        held: &mut Contents,
    ) -> Result<Address> {
        let address = self.table.start + size_of_val(self.new_ports.0.as_slice()) as u64;
        if address == self.table.end {
            let limit = PORT_TABLE_BYTES / size_of::<Port>();
            fail!(InvalidUsage, "the rank needs more than {limit} network links");
        }
        let (protocol, sends) = (lane.protocol(), direction == Direction::Send);
        let fifo = self.fifo(direction, peer, lane, held)?;
        self.new_ports.push(fifo.complete(Port {
            // The proxy checks the flags of what LL sends. No net promises the order in which a
            // message lands, so whatever arrives is counted.
            counted: !sends || protocol != Protocol::LL,
            ..layout::port(&self.sizes, self.rank, direction, peer, lane)
        }));
        let (link, slot_bytes) = (Link { peer, channel: number_of(lane) }, fifo.buffers.stride);
        self.proxy.serve(direction, link, fifo);
        if sends {
            self.network.connect(link, slot_bytes);
        }
        Ok(address)
    }

    fn fifo(
        &mut self,
        direction: Direction,
        peer: u32,
        lane: Lane,
        held: &mut Contents,
    ) -> Result<ProxyFifo> {
        let lent = self.rail_of(direction, peer, lane);
        let Self { slabs, pools, rails, rank, ranks, sizes, gpudirect, .. } = self;
        let (protocol, counts) = (lane.protocol(), slabs.counts(held)?);
        let stride = sizes.of_end(*rank, direction, peer, lane).ring_bytes(lane) / SLOTS;
        let uses_gpudirect = lent.is_none() && gpudirect.serves(direction, protocol);
        let mut make = |slots, lent: Option<GpuSlots>| {
            let buffers = slabs.buffers(slots, stride, uses_gpudirect, held)?;
            Result::<_>::Ok(Buffers { on_gpu: lent.or(buffers.on_gpu), ..buffers })
        };
        let rail = lent.map(|number| &mut rails[number]);
        let Lane::RemoteStripe(stripe) = lane else {
            let buffers = make([SLOTS as u32, 0], rail.and_then(|it| it.carve(SLOTS * stride)))?;
            return Ok(ProxyFifo { protocol, counts, buffers, turn: None, pool: 0 });
        };
        let (sends, slots) = (direction == Direction::Send, pool_slots(sizes, *ranks));
        let (pool, slots, start) = match rail {
            Some(Rail { pool, start, .. }) => {
                (pool, slots.min((rails::POOL_BYTES / stride) as u32), Some(start.clone()))
            }
            None => (&mut pools[usize::from(!sends)], slots, None),
        };
        let buffers = match pool {
            Some(buffers) => buffers,
            none => none.insert(make([slots, TRANSIT_SLOTS], start)?),
        };
        let (from, to) = if sends { (*rank, peer) } else { (peer, *rank) };
        // Both ends of a link give it the same turn, so that in an all-to-all their slots meet.
        let turn = Some(((to + *ranks - from) % *ranks, stripe));
        let pool = lent.map_or(0, |number| number + 1);
        Ok(ProxyFifo { protocol, counts, buffers: buffers.clone(), turn, pool })
    }

    /// The number of the rail on whose GPU an end's slots lie, unless that is this rank's. LL's stay in host memory.
    fn rail_of(&self, direction: Direction, peer: u32, lane: Lane) -> Option<usize> {
        if self.rails.is_empty()
            || direction == Direction::Receive
            || lane.protocol() == Protocol::LL
        {
            return None;
        }
        let lender = self.network.exit_of(Link { peer, channel: number_of(lane) })?;
        self.rails.iter().position(|rail| rail.start.rank == lender)
    }

    /// Enqueues the storing of new ports, ahead of the launch at hand on `stream`.
    #[inline]
    pub fn write_ports(
        &mut self,
        kernels: &Kernels,
        sequence: &Sequence,
        stream: Stream,
    ) -> Result<()> {
        let words = self.new_ports.0.as_slice();
        if !words.is_empty() {
            // SAFETY: no kernel has been given this part of the table.
            let store = |stream| unsafe { kernels.write(stream, self.table.start, words) };
            sequence.run_once(stream, store)?;
            self.table.start += size_of_val(words) as u64;
            self.new_ports.0.clear();
        }
        Ok(())
    }
}

fn pool_slots(sizes: &Sizes, ranks: u32) -> u32 {
    MAX_POOL_SLOTS.min((ranks - 1) * sizes.striping.remote.count * SLOTS as u32)
}

fn number_of(lane: Lane) -> u32 {
    match lane {
        Lane::RemoteStripe(stripe) => MAX_CHANNELS + stripe,
        Lane::LlStripe(_) | Lane::Stripe(_) => unreachable!("init maps {lane:?}"),
        Lane::Channel(channel, protocol) => (1 + protocol as u32) * CHANNEL_PERIOD + channel,
    }
}

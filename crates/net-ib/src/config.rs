//! Every environment variable that the plugin reads. `docs/reference/settings.md` describes them.

use oxccl_socket::env::{
    bytes, count, number, reinterpret, switch, take_warnings, text, tolerated,
};
use oxccl_socket::{Family, SocketSettings};

use crate::error::Result;
use crate::log;
use crate::nic::{GidPolicy, PortList};

pub const MAX_LANES_PER_RAIL: usize = 128;

/// Read when `init` first succeeds. As in NCCL, a negative number counts as unset.
#[derive(Debug)]
pub struct Settings {
    /// `NCCL_IB_HCA`
    pub ports: Option<PortList>,
    /// `NCCL_IB_MERGE_NICS`
    pub merges_ports: bool,
    /// `NCCL_NET_FORCE_MERGE`: the ports of each merged NIC.
    pub forced_merges: Vec<PortList>,
    /// `NCCL_IB_GID_INDEX`, `NCCL_IB_ROCE_VERSION_NUM`, `NCCL_IB_ADDR_FAMILY`, `NCCL_IB_ADDR_RANGE`
    pub gids: GidPolicy,
    /// `NCCL_IB_TIMEOUT`: a packet is sent again after 4.096 µs × 2^this; never, if it is 0.
    pub timeout: u8,
    /// `NCCL_IB_RETRY_CNT`
    pub retries: u8,
    /// `NCCL_IB_SL`
    pub service_level: Option<u8>,
    /// `NCCL_IB_TC`
    pub traffic_class: Option<u8>,
    /// `NCCL_IB_FIFO_TC`: for all that a receiver sends.
    pub advert_traffic_class: Option<u8>,
    /// `NCCL_IB_ECE_ENABLE`
    pub ece_enabled: bool,
    /// `NCCL_IB_PKEY`
    pub partition_index: u16,
    /// `NCCL_IB_QPS_PER_CONNECTION`
    pub lanes_per_rail: usize,
    /// `NCCL_IB_SPLIT_DATA_ON_QPS`
    pub splits_messages: bool,
    /// `NCCL_IB_ADAPTIVE_ROUTING`: unset means on InfiniBand only.
    pub adaptive_routing: Option<bool>,
    /// `NCCL_IB_AR_THRESHOLD`
    pub adaptive_threshold: u64,
    /// `NCCL_IB_PCI_RELAXED_ORDERING`: unset means wherever libibverbs has it.
    pub relaxed_ordering: Option<bool>,
    /// `NCCL_IB_USE_INLINE`
    pub inlines: bool,
    /// `NCCL_IB_RETURN_ASYNC_EVENTS`
    pub events_are_fatal: bool,
    /// `NCCL_DMABUF_ENABLE`
    pub dma_buf_enabled: bool,
    /// `NCCL_GDR_FLUSH_DISABLE`
    pub flush_disabled: bool,
    /// Where the TCP channels listen.
    pub sockets: SocketSettings,
}

impl Settings {
    /// `NCCL_IB_DISABLE`, which holds even where another setting is bad.
    pub fn is_disabled() -> bool {
        switch("NCCL_IB_DISABLE").unwrap_or(false)
    }

    pub fn from_env() -> Result<Self> {
        let sockets = SocketSettings::from_env()?;
        let dma_buf_enabled = switch("NCCL_DMABUF_ENABLE").unwrap_or(true);
        // The library reads the variables so far too, and has warned of them.
        take_warnings();
        let traffic_class = number("NCCL_IB_TC", 0..=u8::MAX);
        let lanes_per_rail = count("NCCL_IB_QPS_PER_CONNECTION").unwrap_or(1);
        let relaxed_ordering = number("NCCL_IB_PCI_RELAXED_ORDERING", 0..=2u8);
        let settings = Self {
            ports: ports(),
            merges_ports: switch("NCCL_IB_MERGE_NICS").unwrap_or(true),
            forced_merges: tolerated("NCCL_NET_FORCE_MERGE", PortList::groups).unwrap_or_default(),
            gids: GidPolicy {
                index: number("NCCL_IB_GID_INDEX", 0..=u8::MAX),
                version: number("NCCL_IB_ROCE_VERSION_NUM", 1..=2).unwrap_or(2),
                family: tolerated("NCCL_IB_ADDR_FAMILY", Family::parse).unwrap_or(Family::V4),
                range: tolerated("NCCL_IB_ADDR_RANGE", str::parse),
            },
            // Job scripts often overshoot these two fields, and NCCL lets them.
            timeout: count("NCCL_IB_TIMEOUT").map_or(20, |n| if n < 32 { n as u8 } else { 0 }),
            retries: count("NCCL_IB_RETRY_CNT").map_or(7, |count| count.min(7) as u8),
            service_level: number("NCCL_IB_SL", 0..=15),
            traffic_class,
            advert_traffic_class: number("NCCL_IB_FIFO_TC", 0..=u8::MAX).or(traffic_class),
            ece_enabled: switch("NCCL_IB_ECE_ENABLE").unwrap_or(true),
            partition_index: number("NCCL_IB_PKEY", 0..=u16::MAX).unwrap_or(0),
            lanes_per_rail: lanes_per_rail.clamp(1, MAX_LANES_PER_RAIL),
            splits_messages: switch("NCCL_IB_SPLIT_DATA_ON_QPS").unwrap_or(false),
            adaptive_routing: switch("NCCL_IB_ADAPTIVE_ROUTING"),
            adaptive_threshold: bytes("NCCL_IB_AR_THRESHOLD").unwrap_or(8192) as u64,
            relaxed_ordering: relaxed_ordering.filter(|&mode| mode != 2).map(|mode| mode == 1),
            inlines: switch("NCCL_IB_USE_INLINE").unwrap_or(true),
            events_are_fatal: switch("NCCL_IB_RETURN_ASYNC_EVENTS").unwrap_or(true),
            dma_buf_enabled,
            flush_disabled: switch("NCCL_GDR_FLUSH_DISABLE").unwrap_or(false),
            sockets,
        };
        take_warnings().into_iter().for_each(log::warn);
        Ok(settings)
    }
}

fn ports() -> Option<PortList> {
    const NAME: &str = "NCCL_IB_HCA";
    let list = text(NAME)?;
    list.parse().ok().or_else(|| {
        let mended = PortList::mended(&list);
        reinterpret(NAME, &mended);
        mended.parse().ok()
    })
}

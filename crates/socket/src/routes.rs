//! Where this host's addresses lead, by the kernel's routing tables.

use std::io;
use std::net::IpAddr;

use if_addrs::IfAddr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The sizes of `nlmsghdr`, `rtmsg`, `rtattr` and `rtnexthop`.
const HEADER_BYTES: usize = 16;
const ROUTE_BYTES: usize = 12;
const ATTRIBUTE_BYTES: usize = 4;
const HOP_BYTES: usize = 8;
/// The kernel sends a dump in parts of at most this size.
const PART_BYTES: usize = 32 << 10;

/// One address of this host.
#[derive(Clone, Copy, Debug)]
pub struct LocalAddress {
    pub address: IpAddr,
    pub prefix_bits: u8,
    /// Whether its interface leads beyond its subnet, or may do so.
    pub is_routed: bool,
}

/// The addresses of all interfaces, or none if they cannot be listed.
pub fn local_addresses() -> Vec<LocalAddress> {
    let routes = routes();
    let describe = |found: if_addrs::Interface| {
        let (prefix_bits, most_bits) = match &found.addr {
            IfAddr::V4(address) => (address.prefixlen, 32),
            IfAddr::V6(address) => (address.prefixlen, 128),
        };
        let leads_out = |route: &Route| {
            found.index.is_some_and(|index| route.interfaces.contains(&index))
                && route.leaves(found.ip(), prefix_bits)
        };
        // An address with no subnet is announced to routers, often from a dummy interface.
        let is_routed = prefix_bits == most_bits
            || routes.as_ref().map_or(true, |routes| routes.iter().any(leads_out));
        LocalAddress { address: found.ip(), prefix_bits, is_routed }
    };
    if_addrs::get_if_addrs().into_iter().flatten().map(describe).collect()
}

struct Route {
    destination: IpAddr,
    prefix_bits: u8,
    interfaces: Vec<u32>,
}

impl Route {
    /// Whether it leads out of a subnet. Link-local destinations do not count.
    fn leaves(&self, address: IpAddr, prefix_bits: u8) -> bool {
        let common_bits = match (self.destination, address) {
            (IpAddr::V4(to), IpAddr::V4(own)) if !to.is_link_local() => {
                (to.to_bits() ^ own.to_bits()).leading_zeros()
            }
            (IpAddr::V6(to), IpAddr::V6(own)) if !to.is_unicast_link_local() => {
                (to.to_bits() ^ own.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common_bits.min(self.prefix_bits.into()) < prefix_bits.into()
    }

    /// Reads an `rtmsg` with its attributes, if it is a unicast route of IP.
    fn read(message: &[u8]) -> Option<Self> {
        let (&[family, prefix_bits, _, _, _, _, _, libc::RTN_UNICAST, ..], attributes) =
            message.split_first_chunk::<ROUTE_BYTES>()?
        else {
            return None;
        };
        let attribute = |kind: u16| {
            let mut all = records(attributes, ATTRIBUTE_BYTES);
            Some(&all.find(|record| record[2..4] == kind.to_ne_bytes())?[ATTRIBUTE_BYTES..])
        };
        let to = attribute(libc::RTA_DST).unwrap_or(&[0; 16]);
        let destination = match family.into() {
            libc::AF_INET => IpAddr::from(*to.first_chunk::<4>()?),
            libc::AF_INET6 => IpAddr::from(*to.first_chunk::<16>()?),
            _ => return None,
        };
        let hops = records(attribute(libc::RTA_MULTIPATH).unwrap_or_default(), HOP_BYTES);
        let indexes = hops.map(|hop| &hop[4..]).chain(attribute(libc::RTA_OIF));
        let interfaces = indexes.filter_map(|it| Some(u32::from_ne_bytes(*it.first_chunk()?)));
        Some(Self { destination, prefix_bits, interfaces: interfaces.collect() })
    }
}

/// The routes of all tables, since hosts with several NICs often have a table for each.
fn routes() -> io::Result<Vec<Route>> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, None)?;
    let mut request = [0; HEADER_BYTES + ROUTE_BYTES];
    request[..4].copy_from_slice(&((HEADER_BYTES + ROUTE_BYTES) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETROUTE.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    net::send(&socket, &request, SendFlags::empty())?;
    let (mut routes, mut part) = (Vec::new(), vec![0; PART_BYTES]);
    loop {
        let receive = || net::recv(&socket, &mut part[..], RecvFlags::empty());
        let (bytes, _) = rustix::io::retry_on_intr(receive)?;
        for message in records(&part[..bytes], HEADER_BYTES) {
            match u16::from_ne_bytes([message[4], message[5]]).into() {
                libc::NLMSG_DONE => return Ok(routes),
                libc::NLMSG_ERROR => return Err(io::ErrorKind::Unsupported.into()),
                _ => routes.extend(Route::read(&message[HEADER_BYTES..])),
            }
        }
    }
}

/// Cuts up records that start with their length, have `least` bytes and are padded to words.
fn records(mut bytes: &[u8], least: usize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = match least {
            HEADER_BYTES => u32::from_ne_bytes(*bytes.first_chunk()?) as usize,
            _ => u16::from_ne_bytes(*bytes.first_chunk()?).into(),
        };
        let record = bytes.get(..length).filter(|_| length >= least)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

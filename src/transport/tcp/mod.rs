//! The built-in net.
//!
//! The two links between a pair of ranks on one channel and pair of NICs share their sockets.
//! Acknowledgements then ride on the data that goes the other way, and are not packets of their own.

mod connector;
mod ends;
mod frame;
mod tuning;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use oxccl_plan::Link;
use oxccl_plan::topology::Attachment;
use oxccl_socket::Interface;
use parking_lot::Mutex;

use self::connector::{Connector, Streams};
use self::ends::{Reader, Writer};
use self::tuning::{Extent, Tuning};
use super::attachment;
use super::net::{Handle, Net, Nic, NicPair, Pending, RecvComm, SendComm};
use crate::base::error::Result;
use crate::base::settings::Settings;
use crate::control::Peers;

pub const NAME: &str = "Socket";
const MAX_STREAMS: usize = 16;

pub fn is_tcp(net: &str) -> bool {
    net.eq_ignore_ascii_case(NAME)
}

pub struct Tcp {
    nics: Vec<Nic>,
    connector: Arc<Mutex<Connector>>,
}

/// The interfaces that settings allow.
pub struct Interfaces {
    found: Vec<Interface>,
    pub nics: Vec<Nic>,
}

impl Interfaces {
    pub fn find(settings: &Settings) -> Result<Self> {
        let found = oxccl_socket::interfaces(&settings.sockets)?;
        let names = settings.sockets.interface_names.as_ref();
        let are_named = names.is_some_and(|names| !names.starts_with('^'));
        let addresses = oxccl_socket::local_addresses();
        let describe = |(number, interface): (usize, &Interface)| {
            let (folder, is_optional) = (folder_of(interface), number > 0 && !are_named);
            let attachment = match is_optional && !may_join(&folder, &folder_of(&found[0])) {
                true => Attachment::Unknown,
                false => attachment::of_address(interface.address, &addresses),
            };
            Nic {
                name: interface.name.clone(),
                pci_path: folder.join("device").canonicalize().ok(),
                megabits_per_second: number_in(&folder, "speed").unwrap_or(0),
                attachment,
                is_optional,
                ..Nic::default()
            }
        };
        Ok(Self { nics: found.iter().enumerate().map(describe).collect(), found })
    }
}

fn folder_of(interface: &Interface) -> PathBuf {
    Path::new("/sys/class/net").join(&interface.name)
}

fn number_in(folder: &Path, file: &str) -> Option<u32> {
    std::fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

/// Taps and overlays pass for Ethernet, with a speed that says nothing of their path.
fn is_tunnel(interface: &Path) -> bool {
    let kinds = [libc::ARPHRD_ETHER, libc::ARPHRD_INFINIBAND];
    let facts = std::fs::read_to_string(interface.join("uevent")).unwrap_or_default();
    number_in(interface, "type").is_some_and(|kind| !kinds.map(u32::from).contains(&kind))
        || interface.join("tun_flags").exists()
        || facts.lines().any(|line| matches!(line, "DEVTYPE=vxlan" | "DEVTYPE=geneve"))
}

/// Whether an interface that nobody has named may carry data beside the `first`. Both are folders in
/// sysfs. A tunnel or a radio may not, nor one whose speed would be a guess beside a known one.
fn may_join(interface: &Path, first: &Path) -> bool {
    !is_tunnel(interface)
        && !interface.join("wireless").exists()
        && (number_in(interface, "speed").is_some() || number_in(first, "speed").is_none())
}

impl Tcp {
    /// Collective: listens on the interfaces that are `wanted`, and learns where the others do. An interface has
    /// `subnet_megabits` if all that it reaches is on its subnet.
    pub fn open(
        peers: &mut Peers,
        Interfaces { found: interfaces, nics }: Interfaces,
        wanted: impl Fn(usize) -> bool,
        subnet_megabits: impl Fn(usize) -> Option<u32>,
        settings: &Settings,
        timeout: Duration,
    ) -> Result<Self> {
        let tuning = |(number, interface): (usize, &Interface)| {
            let extent = match subnet_megabits(number) {
                _ if interface.address.is_loopback() => Extent::Loopback,
                Some(megabits) if !is_tunnel(&folder_of(interface)) => Extent::Subnet { megabits },
                _ => Extent::Beyond,
            };
            Tuning::new(extent, peers.ranks(), settings.socket_streams)
        };
        let tunings: Vec<_> = interfaces.iter().enumerate().map(tuning).collect();
        let listen = |(number, interface): (usize, &Interface)| {
            let listen = || oxccl_socket::listen(interface.address, &settings.sockets);
            let tune = |listener: &TcpListener| tunings[number].flow_control.apply(listener);
            wanted(number).then(|| listen().inspect(tune)).transpose()
        };
        let listeners = interfaces.iter().enumerate().map(listen).collect::<Result<_, _>>()?;
        let connector =
            Connector::open(peers, listeners, tunings, timeout, settings.sockets.host_timeout())?;
        Ok(Self { nics, connector: Arc::new(connector.into()) })
    }

    fn pending<End: ?Sized + 'static>(
        &self,
        link: Link,
        nics: NicPair,
        end: fn(Arc<Streams>) -> Box<End>,
    ) -> Pending<End> {
        let connector = self.connector.clone();
        Box::new(move || {
            let streams = connector.lock().streams((link, nics))?;
            // Only the net and this link hold the connector, so nobody will poll it for a while.
            if streams.is_some() && Arc::strong_count(&connector) == 2 {
                connector.lock().acceptor.clear();
            }
            Ok(streams.map(end))
        })
    }
}

/// All know each other's listeners, so the handle goes unused.
impl Net for Tcp {
    fn name(&self) -> &str {
        NAME
    }

    fn nics(&self) -> &[Nic] {
        &self.nics
    }

    fn advice(&self) -> &str {
        "NCCL_SOCKET_IFNAME chooses the interface, OXCCL_PORT_RANGE keeps to the ports that a \
         firewall lets through, and `ulimit -n` limits the sockets"
    }

    fn listen(&self, nics: NicPair, link: Link) -> Result<(Handle, Pending<dyn RecvComm>)> {
        Ok((
            [0; _],
            self.pending::<dyn RecvComm>(link, nics, |streams| Box::new(Reader::new(streams))),
        ))
    }

    fn forget(&self, link: Link) {
        self.connector.lock().forget(link);
    }

    fn connect(&self, nics: NicPair, link: Link, _: &Handle) -> Result<Pending<dyn SendComm>> {
        Ok(self.pending::<dyn SendComm>(link, nics, |streams| Box::new(Writer::new(streams))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tunnels_are_found_even_if_they_pass_for_ethernet() {
        for (file, text, expected) in [
            ("uevent", "DEVTYPE=vlan\nINTERFACE=eth0.7\n", false),
            ("type", "32\n", false),
            ("type", "65534\n", true),
            ("tun_flags", "0x1002\n", true),
            ("uevent", "DEVTYPE=vxlan\nINTERFACE=overlay\n", true),
        ] {
            let folder = tempfile::TempDir::new().unwrap();
            let folder = folder.path();
            for (file, text) in [("type", "1\n"), ("speed", "10000\n"), (file, text)] {
                std::fs::write(folder.join(file), text).unwrap();
            }
            assert_eq!([is_tunnel(folder), !may_join(folder, folder)], [expected; 2], "{text}");
        }
    }
}

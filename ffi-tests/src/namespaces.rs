//! Hosts as network namespaces: two on a veth pair, or any number on [`Networks`]. They have no
//! names, so they end with the job's processes.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::Worker;
use crate::containers::unshare;

/// Each host's end of the veth pair has this name.
const INTERFACE: &str = "cable0";

/// Whether this user can make network namespaces. If not, this test is skipped.
pub fn are_available() -> bool {
    let mut probe = Namespaces::allow(&ip("link add type veth"));
    let available = probe.stderr(Stdio::null()).status().is_ok_and(|status| status.success());
    if !available {
        crate::skip("it needs `unshare`, `ip` and permission to make network namespaces");
    }
    available
}

/// Cables and switches. Network `n` gives host `h` the port `cable{n}` with the address 10.`n`.0.`h + 1`.
/// Network 0 joins all hosts, and is the one over which ranks find each other.
#[derive(Clone, Debug)]
pub struct Networks {
    /// The hosts on each, with their ports' Mbit/s.
    ports: Vec<Vec<(usize, u32)>>,
    is_shaped: bool,
}

impl Networks {
    /// Has only network 0, with ports of this speed.
    pub fn new(hosts: usize, megabits: u32) -> Self {
        Self { ports: vec![(0..hosts).map(|host| (host, megabits)).collect()], is_shaped: false }
    }

    /// Adds a network, with a port of one speed on each of these hosts.
    pub fn and(mut self, hosts: &[usize], megabits: u32) -> Self {
        self.ports.push(hosts.iter().map(|&host| (host, megabits)).collect());
        self
    }

    /// Cables of 400 Mbit/s from each host to the next, beside a network 0 of 20.
    pub fn ring(hosts: usize) -> Self {
        (0..hosts).fold(Self::new(hosts, 20), |all, host| all.and(&[host, (host + 1) % hosts], 400))
    }

    /// Holds the ports to their speeds. Otherwise those show only in the fabric file.
    pub fn shaped(self) -> Self {
        Self { is_shaped: true, ..self }
    }

    /// The contents of a file for `OXCCL_FABRIC`.
    pub fn fabric_file(&self) -> String {
        let host = |&(host, _): &(usize, u32)| {
            let ports = self.ports.iter().enumerate().filter_map(|(network, ports)| {
                let (_, megabits) = ports.iter().find(|port| port.0 == host)?;
                Some(format!(
                    r#"{{"name": "cable{network}", "network": {network}, "megabits": {megabits}}}"#
                ))
            });
            format!(r#"{{"name": "host{host}", "ports": [{}]}}"#, Vec::from_iter(ports).join(", "))
        };
        let hosts = Vec::from_iter(self.ports[0].iter().map(host)).join(",\n");
        format!(r#"{{"version": 1, "net": "Socket", "hosts": [{hosts}]}}"#)
    }
}

pub(crate) struct Namespaces(Vec<File>);

impl Namespaces {
    /// Wraps `inner`, so that it may create namespaces and has no network but theirs.
    pub(crate) fn allow(inner: &Command) -> Command {
        unshare(&["--map-root-user", "--net"], inner)
    }

    /// With no `networks` there are two hosts, whose network 0 is a veth pair.
    pub(crate) fn create(networks: Option<&Networks>) -> Self {
        let create = || {
            // SAFETY: this affects only this thread, which ends at once.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let count = networks.map_or(2, |networks| networks.ports[0].len());
        let hosts = Self((0..count).map(|_| std::thread::spawn(create).join().unwrap()).collect());
        (0..count).for_each(|host| hosts.run(Some(host), "ip link set lo up"));
        match networks {
            Some(networks) => hosts.wire(networks),
            None => {
                let peer = format!("peer name {INTERFACE} netns {}", hosts.path(1));
                hosts.run(Some(0), &format!("ip link add {INTERFACE} type veth {peer}"));
                (0..2).for_each(|host| hosts.bring_up(host, 0));
            }
        }
        hosts
    }

    /// The switches are bridges in this process's namespace.
    fn wire(&self, networks: &Networks) {
        for (network, ports) in networks.ports.iter().enumerate() {
            self.run(None, &format!("ip link add switch{network} up type bridge"));
            for &(host, megabits) in ports {
                let (outer, inner) = (format!("port{network}-{host}"), format!("cable{network}"));
                let peer = format!("peer name {inner} netns {}", self.path(host));
                self.run(
                    None,
                    &format!("ip link add {outer} up master switch{network} type veth {peer}"),
                );
                self.bring_up(host, network);
                if networks.is_shaped {
                    let limit = format!("root tbf rate {megabits}mbit burst 128kb latency 20ms");
                    self.run(None, &format!("tc qdisc add dev {outer} {limit}"));
                    self.run(Some(host), &format!("tc qdisc add dev {inner} {limit}"));
                }
            }
        }
    }

    fn bring_up(&self, host: usize, network: usize) {
        let address = format!("10.{network}.0.{}/24", host + 1);
        self.run(Some(host), &format!("ip address add {address} dev cable{network}"));
        self.run(Some(host), &format!("ip link set cable{network} up"));
    }

    fn path(&self, host: usize) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0[host].as_raw_fd())
    }

    fn run(&self, host: Option<usize>, words: &str) {
        let (program, arguments) = words.split_once(' ').unwrap();
        let mut command = Command::new(program);
        host.inspect(|&host| self.enter(host, &mut command));
        assert!(command.args(arguments.split(' ')).status().unwrap().success(), "{words}");
    }

    /// Makes `command` run on `host`.
    pub(crate) fn enter(&self, host: usize, command: &mut Command) {
        let namespace = self.0[host].as_raw_fd();
        // SAFETY: the closure makes one system call, on a descriptor that outlives the spawning.
        unsafe {
            command.pre_exec(move || match libc::setns(namespace, libc::CLONE_NEWNET) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        command.env("NCCL_SOCKET_IFNAME", "cable");
    }
}

/// iproute2's command, with these words.
pub fn ip(arguments: &str) -> Command {
    let mut command = Command::new("ip");
    command.args(arguments.split(' '));
    command
}

/// The bytes sent and received on this host's port of network 0.
pub fn bytes_carried() -> u64 {
    let traffic = traffic()[&0];
    traffic.sent + traffic.received
}

/// What a port has carried, in bytes with the packets' headers.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

/// For each of this host's ports, by the number of its network.
fn traffic() -> BTreeMap<usize, Traffic> {
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
    let rows = table.lines().filter_map(|row| row.trim().strip_prefix("cable")?.split_once(':'));
    let read = |(network, counts): (&str, &str)| {
        let counts: Vec<u64> = counts.split_whitespace().map(|it| it.parse().unwrap()).collect();
        (network.parse().unwrap(), Traffic { received: counts[0], sent: counts[8] })
    };
    rows.map(read).collect()
}

/// Collective. What each of this host's ports carries while all ranks do `work`, by its network.
pub fn traffic_of(worker: &Worker, work: impl FnOnce()) -> BTreeMap<usize, Traffic> {
    worker.barrier();
    let before = traffic();
    worker.barrier();
    work();
    worker.barrier();
    let since = |(network, now): (usize, Traffic)| {
        let Traffic { sent, received } = before[&network];
        (network, Traffic { sent: now.sent - sent, received: now.received - received })
    };
    let carried = traffic().into_iter().map(since).collect();
    worker.barrier();
    carried
}

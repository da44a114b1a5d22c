//! The guest's devices, as the kernel shows them.

use std::fs::{self, File};
use std::io::Read;
use std::net::Ipv4Addr;
use std::os::fd::FromRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

/// What a wait may take under emulation, on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);
const ROCE_UDP_PORT: u16 = 4791;

/// Polls until there is a result.
#[track_caller]
pub fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(result) = poll() {
            return result;
        }
        assert!(started.elapsed() < TIMEOUT, "nothing came within {TIMEOUT:?}");
        // Soft-RoCE needs the same CPUs.
        std::thread::sleep(Duration::from_micros(200));
    }
}

pub fn set(name: &str, value: &str) {
    // SAFETY: a rank's only other thread waits for it.
    unsafe { std::env::set_var(name, value) };
}

#[track_caller]
pub fn sh(script: &str) -> String {
    assert!(fs::exists("/.softroce").unwrap(), "this test would change the machine's network");
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A change to the guest's network, which is undone when this is dropped.
pub struct Change(String);

impl Change {
    pub fn new(apply: &str, undo: &str) -> Self {
        sh(apply);
        Self(undo.into())
    }

    /// Loses a share of the packets that leave `rxe{device}`.
    pub fn loss(device: usize, percent: u32) -> Self {
        let queue = format!("dev roce{device} root netem");
        Self::new(
            &format!("tc qdisc add {queue} loss {percent}%"),
            &format!("tc qdisc del {queue}"),
        )
    }

    /// Adds `rxe2` and `rxe3`, joined as the first two are but on a subnet of their own.
    pub fn second_cable() -> Self {
        let apply = "ip link add roce2 mtu 4200 type veth peer name roce3 mtu 4200
            for n in 2 3; do
                ip address add 198.51.100.$n/24 dev roce$n
                ip link set roce$n up
            done
            for n in 2 3; do rdma link add rxe$n type rxe netdev roce$n; done
            while rdma link | grep -q DOWN; do sleep 0.1; done";
        Self::new(apply, "rdma link delete rxe2; rdma link delete rxe3; ip link delete roce2")
    }

    pub fn link_down(device: usize) -> Self {
        let undo = format!(
            "ip link set roce{device} up
             while rdma link | grep -q DOWN; do sleep 0.1; done"
        );
        Self::new(&format!("ip link set roce{device} down"), &undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        sh(&self.0);
    }
}

fn number_in(path: String) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// That have arrived on an interface. Only RDMA crosses `roce0` and `roce1`, and only TCP `lo`.
pub fn bytes_received(interface: &str) -> u64 {
    number_in(format!("/sys/class/net/{interface}/statistics/rx_bytes"))
}

/// One of Soft-RoCE's own counters, which sysfs refreshes at most every 10 ms.
pub fn counter(device: usize, name: &str) -> u64 {
    std::thread::sleep(Duration::from_millis(30));
    number_in(format!("/sys/class/infiniband/rxe{device}/ports/1/hw_counters/{name}"))
}

/// The lines of `rdma resource show KIND` that are not the kernel's own.
pub fn resources(kind: &str) -> Vec<String> {
    let listing = sh(&format!("rdma resource show {kind}"));
    listing.lines().filter(|line| line.contains(" pid ")).map(String::from).collect()
}

/// A RoCE v2 packet over IPv4.
#[derive(Debug)]
pub struct Packet {
    pub source: Ipv4Addr,
    pub traffic_class: u8,
    pub opcode: u8,
    pub pair: u32,
    pub number: u32,
}

impl Packet {
    pub const SEND_ONLY: u8 = 4;
    pub const WRITE_LAST: u8 = 8;
    pub const WRITE_LAST_WITH_IMMEDIATE: u8 = 9;
    pub const WRITE_ONLY_WITH_IMMEDIATE: u8 = 11;
}

/// Records the packets that arrive on either end of the guest's link.
pub struct Wiretap(File);

impl Wiretap {
    pub fn new() -> Self {
        let (kind, room) = (libc::SOCK_DGRAM | libc::SOCK_NONBLOCK, 64i32 << 20);
        // SAFETY: the socket is new, and the option is an `int`.
        unsafe {
            let socket =
                libc::socket(libc::AF_PACKET, kind, (libc::ETH_P_IP as u16).to_be().into());
            let option = (&raw const room).cast();
            assert_eq!(
                libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, option, 4),
                0
            );
            Self(File::from_raw_fd(socket))
        }
    }

    /// Gives the packets seen since the last call.
    pub fn packets(&mut self) -> Vec<Packet> {
        let (mut packets, mut headers) = (Vec::new(), [0; 40]);
        while self.0.read(&mut headers).is_ok() {
            let (ip, udp, transport) = (&headers[..20], &headers[20..28], &headers[28..]);
            let field = |at: usize| {
                u32::from_be_bytes([0, transport[at], transport[at + 1], transport[at + 2]])
            };
            if i32::from(ip[9]) == libc::IPPROTO_UDP && udp[2..4] == ROCE_UDP_PORT.to_be_bytes() {
                let source = Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]);
                packets.push(Packet {
                    source,
                    traffic_class: ip[1],
                    opcode: transport[0],
                    pair: field(5),
                    number: field(9),
                });
            }
        }
        packets
    }
}

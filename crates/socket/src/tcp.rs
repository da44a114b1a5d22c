//! Non-blocking TCP sockets.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::{Error, Key, Result, SocketSettings, above_stdio};

/// How a connection departs from the system's choices.
#[derive(Clone, Copy, Default)]
pub struct FlowControl {
    /// It takes Reno in BBR's place, which every process may.
    pub avoids_bbr: bool,
    /// The size of its receive buffer, which then does not grow.
    pub receive_bytes: Option<usize>,
}

impl FlowControl {
    /// Takes a listener, or a socket that has yet to connect: later, BBR's pacing and the first limit of
    /// the window would stay. The connection works without what a sandbox refuses.
    pub fn apply(self, socket: impl AsFd) {
        if self.avoids_bbr && sockopt::tcp_congestion(&socket).is_ok_and(|it| it.starts_with("bbr"))
        {
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        if let Some(bytes) = self.receive_bytes {
            let _ = sockopt::set_socket_recv_buffer_size(&socket, bytes);
        }
    }
}

/// A non-blocking listener on a free port, within `OXCCL_PORT_RANGE` if that is set.
pub fn listen(address: IpAddr, settings: &SocketSettings) -> Result<TcpListener> {
    let Some((low, high)) = settings.port_range else {
        let action = format_args!("listen on {address} (NCCL_SOCKET_IFNAME chooses the interface)");
        return listen_at((address, 0).into()).map_err(|cause| Error::cannot(action, cause));
    };
    // The search starts at random, so that the ranks of a host do not all try the same taken ports.
    let random = Key::random().map_err(|cause| Error::cannot("draw random bytes", cause))?;
    let start = u16::from_le_bytes([random.as_bytes()[0], random.as_bytes()[1]]);
    let start = low + start % (high - low + 1);
    for port in (start..=high).chain(low..start) {
        match listen_at((address, port).into()) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            Err(cause) => {
                let action =
                    format!("listen on {address}, port {port} (OXCCL_PORT_RANGE={low}-{high})");
                return Err(Error::cannot(action, cause));
            }
            Ok(listener) => return Ok(listener),
        }
    }
    Err(Error::System(format!(
        "cannot listen on {address}: all ports of OXCCL_PORT_RANGE={low}-{high} are in use"
    )))
}

pub fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(address)?;
    // The closed connections of an earlier job would hold a chosen port for a minute.
    let _ = sockopt::set_socket_reuseaddr(&socket, address.port() != 0);
    net::bind(&socket, &address)?;
    net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket.into())
}

/// Starts a non-blocking connection. Until it is made, reads and writes give `WouldBlock`; if it
/// fails, the first of them gives the cause.
pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    connect_from(None, FlowControl::default(), address)
}

/// As [`connect`], from the `source` address if one is given.
pub fn connect_from(
    source: Option<IpAddr>,
    flow_control: FlowControl,
    address: SocketAddr,
) -> io::Result<TcpStream> {
    let socket = new_socket(address)?;
    flow_control.apply(&socket);
    if let Some(source) = source {
        net::bind(&socket, &SocketAddr::new(source, 0))?;
    }
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket.into()),
        Err(cause) => Err(cause.into()),
    }
}

/// Has a connection send small writes at once, and end when it is idle and the other host has been
/// silent for about `host_timeout`. That host's kernel answers even for a process that is stopped.
///
/// Both ends call this, since under gVisor an accepted socket does not inherit its listener's
/// options. The connection works without any that a sandbox refuses.
pub fn set_options(socket: impl AsFd, host_timeout: Duration) {
    let step = Duration::from_secs((host_timeout.as_secs() / 6).clamp(1, 3600));
    let probes = (host_timeout.as_secs() / step.as_secs()).clamp(1, 127);
    let _ = sockopt::set_tcp_nodelay(&socket, true);
    let _ = sockopt::set_tcp_keepidle(&socket, step);
    let _ = sockopt::set_tcp_keepintvl(&socket, step);
    let _ = sockopt::set_tcp_keepcnt(&socket, probes as u32);
    let _ = sockopt::set_socket_keepalive(socket, true);
}

/// Whether the other end closed the connection, as opposed to the path to it failing.
pub fn is_hang_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

fn new_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(above_stdio(net::socket_with(family, SocketType::STREAM, flags, None)?)?)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn flow_control_replaces_only_bbr_and_passes_to_accepted_connections() {
        for (before, after) in [("bbr", "reno"), ("cubic", "cubic")] {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            // A kernel may lack either.
            if sockopt::set_tcp_congestion(&listener, before).is_err() {
                continue;
            }
            let flow_control = FlowControl { avoids_bbr: true, receive_bytes: Some(50_000) };
            flow_control.apply(&listener);
            let dialled = connect_from(None, flow_control, listener.local_addr().unwrap()).unwrap();
            let (accepted, _) = listener.accept().unwrap();
            assert_eq!(sockopt::tcp_congestion(&accepted).unwrap(), after);
            assert_ne!(sockopt::tcp_congestion(&dialled).unwrap(), "bbr");
            assert_eq!([accepted, dialled].map(sockopt::socket_recv_buffer_size), [Ok(100_000); 2]);
        }
    }

    #[test]
    fn an_accepted_connection_gets_its_options_without_its_listener() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let _dialled = connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        set_options(&accepted, Duration::from_secs(30));
        assert!(accepted.nodelay().unwrap() && sockopt::socket_keepalive(&accepted).unwrap());
        assert_eq!(sockopt::tcp_keepidle(&accepted), Ok(Duration::from_secs(5)));
    }

    #[test]
    fn listeners_keep_to_the_port_range() {
        let loopback = Ipv4Addr::LOCALHOST.into();
        let first = listen(loopback, &SocketSettings::default()).unwrap();
        let port = first.local_addr().unwrap().port();
        let settings =
            SocketSettings { port_range: Some((port, port)), ..SocketSettings::default() };
        let refusal = listen(loopback, &settings).unwrap_err().to_string();
        assert!(refusal.contains(&format!("OXCCL_PORT_RANGE={port}-{port}")), "{refusal}");
        drop(first);
        assert_eq!(listen(loopback, &settings).unwrap().local_addr().unwrap().port(), port);
    }
}

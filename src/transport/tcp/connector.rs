//! Makes the sockets between two ranks. The higher one dials, passes the challenge, and says who it is.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_plan::Link;
use oxccl_socket::{Acceptor, Dialer, Key};
use parking_lot::Mutex;
use rustix::io::Errno;

use super::MAX_STREAMS;
use super::tuning::Tuning;
use crate::base::error::{OrSystem, Result, fail};
use crate::base::silence::Silence;
use crate::control::Peers;
use crate::transport::net::NicPair;

/// Sockets serve both directions of a channel that take the same NICs.
type Connection = (Link, NicPair);

/// The sockets of a pair of ranks on one channel.
pub struct Streams {
    pub sockets: Vec<TcpStream>,
    pub peer: SocketAddr,
    host_timeout: Duration,
    /// When the sockets were last checked, and what is known of each.
    silences: Mutex<(Instant, Vec<Silence>)>,
}

impl Streams {
    fn new(sockets: Vec<TcpStream>, host_timeout: Duration) -> io::Result<Arc<Self>> {
        sockets.iter().for_each(|socket| oxccl_socket::set_options(socket, host_timeout));
        let silences = Mutex::new((Instant::now(), vec![Silence::default(); sockets.len()]));
        Ok(Arc::new(Self { peer: sockets[0].peer_addr()?, sockets, host_timeout, silences }))
    }

    /// Fails once the path has vanished with data in flight. An end calls it while it waits.
    #[cold]
    pub fn check_path(&self) -> io::Result<()> {
        let (now, (checked_at, silences)) = (Instant::now(), &mut *self.silences.lock());
        if now.saturating_duration_since(*checked_at) >= Silence::CHECK_EVERY {
            for (socket, silence) in self.sockets.iter().zip(silences) {
                silence.check(socket, self.host_timeout, now)?;
            }
            *checked_at = now;
        }
        Ok(())
    }
}

impl Drop for Streams {
    /// Closing alone would tell the peer nothing while a forked child has the descriptors.
    fn drop(&mut self) {
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Write)));
    }
}

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Hello {
    rank: u32,
    channel: u32,
    stream: u32,
    streams: u32,
    /// The NICs of the dialer and of the listener.
    nics: [u32; 2],
}

/// A proved socket whose hello is arriving. It is never dropped, as its dialer would not dial again.
struct Incoming {
    socket: TcpStream,
    hello: Hello,
    received: usize,
}

impl Incoming {
    /// Says whether the whole hello is there.
    fn advance(&mut self) -> io::Result<bool> {
        let hello = bytemuck::bytes_of_mut(&mut self.hello);
        match self.socket.read(&mut hello[self.received..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => self.received += bytes,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        Ok(self.received == hello.len())
    }
}

/// The streams that this rank is dialling for one link, each with whether it has sent its hello.
type Outgoing = Vec<(Dialer, bool)>;

pub struct Connector {
    rank: u32,
    key: Key,
    /// There is one for each NIC.
    tunings: Vec<Tuning>,
    timeout: Duration,
    host_timeout: Duration,
    pub acceptor: Acceptor,
    /// The addresses of each rank's listeners, by NIC.
    addresses: Vec<Vec<Option<SocketAddr>>>,
    outgoing: HashMap<Connection, Outgoing>,
    incoming: Vec<Incoming>,
    /// The links of which only some streams have said hello.
    partial: HashMap<Connection, Vec<Option<TcpStream>>>,
    ready: HashMap<Connection, Arc<Streams>>,
}

impl Connector {
    /// Collective: learns where the other ranks listen.
    pub fn open(
        peers: &mut Peers,
        listeners: Vec<Option<TcpListener>>,
        tunings: Vec<Tuning>,
        timeout: Duration,
        host_timeout: Duration,
    ) -> Result<Self> {
        let own = listeners.iter().map(|it| it.as_ref().map(TcpListener::local_addr).transpose());
        let own: io::Result<Vec<_>> = own.collect();
        let key = peers.link_key().derive(b"tcp");
        Ok(Self {
            rank: peers.rank(),
            key,
            tunings,
            timeout,
            host_timeout,
            addresses: peers.all_gather(&own.or_cannot("read a listener's address")?)?,
            acceptor: Acceptor::new(listeners.into_iter().flatten().collect(), key),
            outgoing: HashMap::new(),
            incoming: Vec::new(),
            partial: HashMap::new(),
            ready: HashMap::new(),
        })
    }

    /// Call it until it gives the link's sockets. The peer must be doing the same.
    pub fn streams(&mut self, connection: Connection) -> Result<Option<Arc<Streams>>> {
        let (link, nics) = connection;
        if self.ready.contains_key(&connection) {
        } else if link.peer < self.rank {
            let Some(address) = self.addresses[link.peer as usize][nics.peer] else {
                fail!(Internal, "rank {} does not listen on its NIC {}", link.peer, nics.peer);
            };
            self.dial(connection, address).or_cannot(format_args!("reach {address}"))?;
        } else {
            self.accept().or_cannot("accept a connection")?;
        }
        Ok(self.ready.get(&connection).cloned())
    }

    pub fn forget(&mut self, link: Link) {
        self.ready.retain(|connection, _| connection.0 != link);
        self.outgoing.retain(|connection, _| connection.0 != link);
    }

    fn dial(&mut self, connection: Connection, address: SocketAddr) -> io::Result<()> {
        let Self { rank, key, .. } = *self;
        let ((link, nics), own) = (connection, &self.addresses[rank as usize]);
        let Tuning { streams, flow_control } = self.tunings[nics.own];
        // The source address tells the peer, and routes by source, which NIC to take.
        let source = own[nics.own].map(|it| it.ip()).filter(|it| it.is_ipv4() == address.is_ipv4());
        let source = source.filter(|_| own.iter().flatten().count() > 1);
        let mut outgoing = match self.outgoing.remove(&connection) {
            Some(outgoing) => outgoing,
            None => {
                let dial =
                    |_| Ok((Dialer::from_source(source, flow_control, address, key)?, false));
                (0..streams).map(dial).collect::<io::Result<_>>()?
            }
        };
        for (stream, (dialer, is_done)) in (0..).zip(&mut outgoing) {
            if !*is_done && dialer.advance()? {
                let nics = [nics.own as u32, nics.peer as u32];
                let hello =
                    Hello { rank, channel: link.channel, stream, streams: streams as u32, nics };
                // The other end has read all that went before, so this fits the socket's buffer.
                dialer.stream.write_all(bytemuck::bytes_of(&hello))?;
                *is_done = true;
            }
        }
        if outgoing.iter().all(|&(_, is_done)| is_done) {
            let sockets = outgoing.into_iter().map(|(dialer, _)| dialer.stream).collect();
            self.ready.insert(connection, Streams::new(sockets, self.host_timeout)?);
        } else if outgoing.iter().any(|(dialer, _)| dialer.unanswered_for() > self.timeout / 2) {
            // This end gives up before the link's own timeout, as only it knows the address.
            return Err(Errno::TIMEDOUT.into());
        } else {
            self.outgoing.insert(connection, outgoing);
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        let log = |cause: io::Error| tracing::info!("dropped a connection: {cause}");
        for socket in self.acceptor.poll()?.into_iter().filter_map(|it| it.map_err(log).ok()) {
            self.incoming.push(Incoming { socket, hello: Hello::default(), received: 0 });
        }
        for mut incoming in std::mem::take(&mut self.incoming) {
            match incoming.advance() {
                Ok(true) => self.add_stream(incoming)?,
                Ok(false) => self.incoming.push(incoming),
                Err(cause) => log(cause),
            }
        }
        Ok(())
    }

    fn add_stream(&mut self, Incoming { socket, hello, .. }: Incoming) -> io::Result<()> {
        let [peer, own] = hello.nics.map(|nic| nic as usize);
        let connection = (Link { peer: hello.rank, channel: hello.channel }, NicPair { own, peer });
        let sockets = self.partial.entry(connection).or_default();
        sockets.resize_with(MAX_STREAMS.min(hello.streams as usize), || None);
        *sockets.get_mut(hello.stream as usize).ok_or(ErrorKind::InvalidData)? = Some(socket);
        if sockets.iter().all(Option::is_some) {
            let sockets =
                self.partial.remove(&connection).into_iter().flatten().flatten().collect();
            self.ready.insert(connection, Streams::new(sockets, self.host_timeout)?);
        }
        Ok(())
    }
}

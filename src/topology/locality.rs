//! The NUMA node and the socket that a rank is bound to.

use serde::{Deserialize, Serialize};

use super::cores::Cores;
use super::sysfs::Sysfs;

/// Each is known only if all the cores that the rank may run on have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locality {
    /// A machine with one node gives none, since there is nothing to choose.
    pub node: Option<u32>,
    pub socket: Option<u32>,
}

impl Locality {
    pub fn of(cores: &Cores, sysfs: &Sysfs) -> Self {
        let holds_all = |list: &str| Cores::parse(list).is_some_and(|it| it.contains_all(cores));
        // Nodes are listed as cores are.
        let nodes = Cores::parse(&sysfs.nodes()).filter(|nodes| nodes.iter().count() > 1);
        let node = nodes.and_then(|nodes| {
            nodes.iter().map(|node| node as u32).find(|&node| holds_all(&sysfs.cores_of(node)))
        });
        let socket = cores.iter().next().and_then(|core| sysfs.socket_of(core));
        Self { node, socket: socket.filter(|(_, list)| holds_all(list)).map(|(number, _)| number) }
    }
}

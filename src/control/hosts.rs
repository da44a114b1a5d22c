//! Which ranks share a host.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::base::process::system;
use crate::base::settings::Settings;

/// This is equal for the processes that may share memory and descriptors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostId(pub [u8; 16]);

impl HostId {
    /// `NCCL_HOSTID` can part the ranks of a machine. It cannot join those of two kernels or network
    /// namespaces, which have no way to pass descriptors.
    pub fn own(settings: &Settings) -> Self {
        // A sandbox may hide these files and give all its hosts one name, but not one address.
        let stand_in = |_| {
            let interfaces = oxccl_socket::interfaces(&Default::default()).ok();
            format!("{} {interfaces:?}", system::host_name())
        };
        let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(stand_in);
        let network = fs::metadata("/proc/self/ns/net");
        let network = network.map_or_else(stand_in, |namespace| namespace.ino().to_string());
        let name = settings.host_name();
        let mut id = *blake3::hash(kernel.as_bytes()).as_bytes();
        id[8..16]
            .copy_from_slice(&blake3::hash((network + " " + &name).as_bytes()).as_bytes()[..8]);
        Self(*id.first_chunk().expect("a hash is longer"))
    }

    /// This is equal for the processes under one kernel, whatever their containers.
    pub fn kernel(self) -> u64 {
        u64::from_le_bytes(*self.0.first_chunk().expect("an id is longer"))
    }
}

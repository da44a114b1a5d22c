//! The 128 bytes that name a communicator before it exists.

use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::Key;
use crate::error::{OrSystem, Result, fail};

const MAGIC: [u8; 8] = *b"oxccl\0id";
const FORMAT: u8 = 1;

/// Only a secret and a place: making one starts no thread and opens no socket, so an unused id
/// costs nothing and the process that made it may exit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct UniqueId {
    magic: [u8; 8],
    format: u8,
    host: [u8; 32],
    secret: Key,
}

impl UniqueId {
    pub const BYTES: usize = 128;

    pub fn generate() -> Result<Self> {
        let secret = Key::random().or_cannot("draw random bytes for a unique id")?;
        Ok(Self { magic: MAGIC, format: FORMAT, host: this_host(), secret })
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        postcard::to_slice(&self, &mut bytes).expect("an id fits in its 128 bytes");
        bytes
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        let Some(id) = postcard::from_bytes::<Self>(bytes).ok().filter(|id| id.magic == MAGIC)
        else {
            fail!(InvalidArgument, "the unique id was not made by oxccl's ncclGetUniqueId");
        };
        if id.format != FORMAT {
            fail!(InvalidUsage, "the unique id was made by another version of oxccl");
        }
        if id.host != this_host() {
            fail!(
                InvalidUsage,
                "the unique id was made on another host or in another network namespace; \
                 oxccl joins only the ranks of one host"
            );
        }
        Ok(id)
    }

    /// Another id, which all who hold this one can work out and nobody else can.
    pub fn derive(&self, purpose: &str) -> Self {
        let secret = self.secret.derive(format!("id for {purpose}").as_bytes());
        Self { secret, ..*self }
    }

    pub(super) fn link_key(&self) -> Key {
        self.secret.derive(b"links")
    }

    /// Tells ids apart without giving them away.
    pub fn public_hash(&self) -> u64 {
        let hash = blake3::keyed_hash(self.secret.as_bytes(), b"public hash");
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }

    /// The abstract socket on which rank 0 listens. Anyone can list it, so it hides the secret.
    pub(super) fn socket_name(&self) -> String {
        format!(
            "oxccl-{}",
            &blake3::keyed_hash(self.secret.as_bytes(), b"socket name").to_hex()[..32]
        )
    }

    /// What `rank` shows to prove that it holds the id.
    pub(super) fn ticket(&self, rank: u32) -> [u8; 32] {
        blake3::keyed_hash(self.secret.as_bytes(), &rank.to_le_bytes()).into()
    }
}

/// Equal for the processes that can reach each other's abstract sockets.
fn this_host() -> [u8; 32] {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino());
    blake3::Hasher::new().update(&boot).update(&network.to_le_bytes()).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Code;

    fn code_of(bytes: &[u8; UniqueId::BYTES]) -> Option<Code> {
        UniqueId::from_bytes(bytes).err().map(|error| error.code())
    }

    #[test]
    fn only_our_own_ids_from_this_host_are_accepted() {
        let id = UniqueId::generate().unwrap();
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap().socket_name(), id.socket_name());
        assert_eq!(code_of(&[0; UniqueId::BYTES]), Some(Code::InvalidArgument));
        assert_eq!(code_of(&UniqueId { host: [1; 32], ..id }.to_bytes()), Some(Code::InvalidUsage));
        assert_eq!(code_of(&UniqueId { format: 0, ..id }.to_bytes()), Some(Code::InvalidUsage));
    }
}

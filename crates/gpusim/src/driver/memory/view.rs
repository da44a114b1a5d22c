//! Which memory a context's kernels may touch.

use gpusim_ptx::{GlobalMemory, Home, PageLocks, Span, Team};

use super::{AddressSpace, Backing, Mapping, Protection};
use crate::driver::context::Context;
use crate::{Links, Session};

pub struct View<'a> {
    pub space: &'a AddressSpace,
    pub session: &'static Session,
    pub context: &'a Context,
}

// SAFETY: a mapping keeps its bytes alive (for registered memory, the program has promised to), at the same
// offset in a page as its addresses. It cannot be removed while the space is borrowed, and removing it
// changes the generation.
unsafe impl GlobalMemory for View<'_> {
    fn resolve(&self, address: u64) -> Result<Span, String> {
        let unknown = || {
            self.space
                .diagnose(address)
                .unwrap_or_else(|| "neither device memory nor pinned host memory".into())
        };
        let mapping = self.space.find(address).ok_or_else(unknown)?;
        let span = Span {
            start: mapping.start,
            len: mapping.len,
            bytes: mapping.bytes(),
            home: Home::Host,
            writable: true,
            atomics: true,
            whole_lines: false,
            loses_stores: false,
        };
        let Context { handle, gpu, .. } = *self.context;
        let (memory, writable) = match &mapping.backing {
            Backing::Multicast(..) => {
                return Err(
                    "a multicast address takes only stores and multimem instructions".into()
                );
            }
            Backing::Pinned(_) => return Ok(span),
            &Backing::Registered { writable } => return Ok(Span { writable, ..span }),
            Backing::Virtual(memory, rights) => match rights[gpu.0 as usize] {
                Protection::None => {
                    return Err("cuMemSetAccess has not given this GPU access".into());
                }
                protection => (memory, protection == Protection::ReadWrite),
            },
            Backing::Imported(..) if mapping.context != handle => {
                return Err("the IPC handle was opened in another context".into());
            }
            Backing::Imported(memory, _) if !memory.is_alive() => {
                return Err("the process that owns this memory has freed it".into());
            }
            Backing::Allocated(memory) if mapping.is_pooled && memory.gpu != gpu => {
                return Err("the memory is from another GPU's pool".into());
            }
            Backing::Allocated(memory)
                if mapping.context != handle
                    && !self.space.peers.contains(&(handle, mapping.context)) =>
            {
                return Err(format!(
                    "the memory belongs to another context, on GPU {}, and peer access is not enabled",
                    memory.gpu.0
                ));
            }
            Backing::Allocated(memory) | Backing::Imported(memory, _) => (memory, true),
        };
        let links = self.session.machine.links;
        let is_near = memory.gpu == gpu || links == Links::Nvlink;
        Ok(Span {
            home: Home::Device { gpu: memory.gpu.0, position: memory.position },
            writable,
            atomics: is_near,
            whole_lines: is_near,
            loses_stores: !is_near && links == Links::Lossy,
            ..span
        })
    }

    fn has_multicast(&self) -> bool {
        self.session.machine.has_multicast()
    }

    fn is_multicast(&self, address: u64) -> bool {
        self.space
            .find(address)
            .is_some_and(|mapping| matches!(mapping.backing, Backing::Multicast(..)))
    }

    fn team(&self, address: u64) -> Result<Team, String> {
        let Some(Mapping { start, backing: Backing::Multicast(object, rights), .. }) =
            self.space.find(address)
        else {
            return Err(self
                .space
                .diagnose(address)
                .filter(|_| self.space.find(address).is_none())
                .unwrap_or_else(|| "not a multicast address".into()));
        };
        let gpu = self.context.gpu;
        match rights[gpu.0 as usize] {
            Protection::None => Err("cuMemSetAccess has not given this GPU access".into()),
            protection => object.team(
                &self.session.machine,
                gpu,
                [*start, address],
                protection == Protection::ReadWrite,
            ),
        }
    }

    fn generation(&self) -> u64 {
        self.space.generation
    }

    fn locks(&self) -> &PageLocks {
        self.session.locks()
    }
}

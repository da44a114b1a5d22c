//! The bytes of device memory: a range of an anonymous file, which other processes can map too.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::Machine;
use crate::driver::Handle;
use crate::error::{Code, Result, require};
use crate::machine::{Gpu, MAX_GPUS};

/// A multiple of every page size. It is also the size of the header before each allocation.
pub(super) const PAGE: u64 = 64 << 10;
/// The unused addresses on each side of an allocation.
pub(super) const GUARD: u64 = 1 << 20;
/// The first word of a header. The GPU, the length and the position follow.
const ALIVE: u64 = u64::from_le_bytes(*b"gpusimem");

/// The process id, descriptor, offset and position of an allocation, after [`ALIVE`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle([u64; 8]);

/// One sparse file holds all of a process's plain allocations, since descriptors are scarce.
struct Heap {
    file: Option<Arc<File>>,
    end: u64,
    used: [u64; MAX_GPUS],
}

static HEAP: Mutex<Heap> = Mutex::new(Heap { file: None, end: 0, used: [0; MAX_GPUS] });

enum Origin {
    Heap {
        file: Arc<File>,
        offset: u64,
    },
    /// From `cuMemCreate`: a file of its own, which lives while any process refers to it.
    /// It is only kept open if it may be exported.
    Created(Option<File>),
    Imported,
}

pub struct DeviceMemory {
    pub gpu: Gpu,
    pub len: u64,
    /// A name for the first byte that all processes agree on.
    pub position: u64,
    /// Whether `cuMemCreate` in this process was asked to let NICs reach it.
    pub allows_rdma: bool,
    /// What the virtual-memory calls name it by.
    pub(super) handle: Handle,
    map: MmapRaw,
    origin: Origin,
}

pub(super) fn anonymous_file() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"gpusim".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

/// The descriptor stays the caller's.
pub fn duplicate(descriptor: i32) -> Result<File> {
    // SAFETY: duplicating has no preconditions; a bad descriptor gives an error.
    let duplicate = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    require(duplicate >= 0, "not an open file descriptor")?;
    // SAFETY: the duplicate is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(duplicate) })
}

fn extent(len: u64) -> u64 {
    PAGE + len.next_multiple_of(PAGE)
}

impl Heap {
    /// Writes a header at `offset`, which must be the end of the file, and maps the memory after it.
    fn carve(
        &mut self,
        file: &File,
        offset: u64,
        gpu: Gpu,
        len: u64,
        origin: Origin,
    ) -> Result<DeviceMemory> {
        let used = &mut self.used[gpu.0 as usize];
        if len > Machine::MEMORY_BYTES - *used {
            return Err(Code::OutOfMemory.into());
        }
        let position = RandomState::new().hash_one(offset) / PAGE * PAGE;
        file.set_len(offset + extent(len))?;
        file.write_all_at(
            [ALIVE, gpu.0.into(), len, position].map(u64::to_ne_bytes).as_flattened(),
            offset,
        )?;
        let memory = DeviceMemory::map(file, offset, origin)?;
        *used += len;
        Ok(memory)
    }
}

impl DeviceMemory {
    pub fn used_bytes(gpu: Gpu) -> u64 {
        HEAP.lock().used[gpu.0 as usize]
    }

    pub(super) fn allocate(gpu: Gpu, len: u64) -> Result<Self> {
        let mut heap = HEAP.lock();
        let file = match &heap.file {
            Some(file) => file.clone(),
            None => heap.file.insert(Arc::new(anonymous_file()?)).clone(),
        };
        let offset = heap.end;
        let memory =
            heap.carve(&file, offset, gpu, len, Origin::Heap { file: file.clone(), offset })?;
        heap.end += extent(len);
        Ok(memory)
    }

    pub fn create(gpu: Gpu, len: u64, exportable: bool) -> Result<Self> {
        let file = anonymous_file()?;
        let origin = Origin::Created(exportable.then(|| file.try_clone()).transpose()?);
        HEAP.lock().carve(&file, 0, gpu, len, origin)
    }

    fn map(file: &File, offset: u64, origin: Origin) -> Result<Self> {
        let mut header = [[0; 8]; 4];
        let has_header = file.read_exact_at(header.as_flattened_mut(), offset).is_ok();
        let [magic, gpu, len, position] = header.map(u64::from_ne_bytes);
        require(has_header && magic == ALIVE, "the handle does not name live device memory")?;
        let map = MmapOptions::new().offset(offset).len(extent(len) as usize).map_raw(file)?;
        Ok(Self {
            gpu: Gpu(gpu as u32),
            len,
            position,
            allows_rdma: false,
            handle: Handle::unique(),
            map,
            origin,
        })
    }

    pub(super) fn ipc_handle(&self) -> IpcHandle {
        let Origin::Heap { file, offset } = &self.origin else { return IpcHandle([0; 8]) };
        IpcHandle([
            ALIVE,
            std::process::id().into(),
            file.as_raw_fd() as u64,
            *offset,
            self.position,
            0,
            0,
            0,
        ])
    }

    pub(super) fn open_ipc(
        &IpcHandle([magic, process, descriptor, offset, position, ..]): &IpcHandle,
    ) -> Result<Self> {
        require(magic == ALIVE, "not an IPC handle")?;
        if process == std::process::id().into() {
            return Err(Code::InvalidContext.because("a process cannot open its own IPC handle"));
        }
        let file =
            File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"));
        let file = file.map_err(|error| {
            Code::InvalidValue
                .because(format!("cannot reach the memory of process {process}: {error}"))
        })?;
        let memory = Self::map(&file, offset, Origin::Imported)?;
        require(memory.position == position, "the IPC handle is stale")?;
        Ok(memory)
    }

    pub fn is_shareable(&self) -> bool {
        matches!(self.origin, Origin::Created(Some(_)) | Origin::Imported)
    }

    pub fn export_descriptor(&self) -> Result<OwnedFd> {
        match &self.origin {
            Origin::Created(Some(file)) => Ok(file.try_clone()?.into()),
            _ => {
                Err(Code::InvalidValue.because("the memory was not created with this handle type"))
            }
        }
    }

    pub fn import(file: &File) -> Result<Self> {
        Self::map(file, 0, Origin::Imported)
    }

    pub(super) fn bytes(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(PAGE as usize)
    }

    /// False once the process that allocated the memory has freed it.
    pub(super) fn is_alive(&self) -> bool {
        // SAFETY: the header is mapped and aligned. The load orders nothing: it only detects a mistake.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) }.load(Ordering::Relaxed)
            == ALIVE
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Origin::Heap { file, offset } = &self.origin {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            // SAFETY: the range is this allocation's. Its header becomes zeros, which tells the importers.
            unsafe {
                libc::fallocate(file.as_raw_fd(), mode, *offset as i64, extent(self.len) as i64)
            };
        }
        if !matches!(self.origin, Origin::Imported) {
            HEAP.lock().used[self.gpu.0 as usize] -= self.len;
        }
    }
}

/// Takes `len` inaccessible addresses, between guards, for the rest of the process's life.
pub(super) fn reserve(len: u64, alignment: u64) -> Result<u64> {
    let alignment = alignment.max(PAGE);
    let total = len.saturating_add(alignment).saturating_add(2 * GUARD) as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice affects no existing memory.
    match unsafe { libc::mmap(std::ptr::null_mut(), total, libc::PROT_NONE, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error().into()),
        start => Ok((start as u64 + GUARD).next_multiple_of(alignment)),
    }
}

pub(super) fn is_mapped(start: u64, len: u64) -> bool {
    // SAFETY: neither call touches memory; an asynchronous `msync` only checks that the range is mapped.
    unsafe {
        let slack = start % libc::sysconf(libc::_SC_PAGESIZE) as u64;
        libc::msync((start - slack) as *mut _, len.saturating_add(slack) as usize, libc::MS_ASYNC)
            == 0
    }
}

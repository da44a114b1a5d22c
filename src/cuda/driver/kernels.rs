//! The embedded kernels, loaded once for each context.

use std::ffi::{CStr, CString};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CUfunction, CUmodule};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::device::Device;
use super::launch::{Launcher, Start};
use super::stream::{Event, Stream};
use super::{Release, api};
use crate::base::error::{Result, fail};
use crate::cuda::abi::{self, Address, INLINE_WORDS, MAX_THREADS, WARP, WORD_BYTES, WRITE_WORDS};

#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// Loading may wait for running kernels, so a context's later communicators must not load again.
static LOADED: Mutex<Vec<(Device, Weak<Kernels>)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
}

/// The kernels of `kernels/quick_shot.cuh`. Each exists for up to 2, 4 and 8 ranks.
#[derive(Clone, Copy)]
pub enum QuickKernel {
    OneShotF32,
    OneShotBf16,
    OneShotF16,
    ScatteredF32,
    ScatteredBf16,
    ScatteredF16,
    Copies,
}

/// A [`QuickKernel`] indexes these.
const QUICK_NAMES: [&str; 7] = [
    "oneshot_f32",
    "oneshot_bf16",
    "oneshot_f16",
    "scattered_f32",
    "scattered_bf16",
    "scattered_f16",
    "copies",
];

pub struct Kernels {
    device: Device,
    module: usize,
    run: usize,
    shot: usize,
    quick: [[usize; abi::MAX_QUICK_RANKS.ilog2() as usize]; QUICK_NAMES.len()],
    copy: usize,
    write: usize,
    rma: usize,
    land: usize,
    prove_switch: usize,
    launcher: Launcher,
    multiprocessors: u32,
    /// How many blocks of the largest size the context holds at once.
    pub resident_blocks: u32,
    /// The largest grids that it holds at once, each with half the threads of the one before.
    pub resident_grids: Vec<Grid>,
    /// The same for the kernel of one-sided calls.
    pub resident_rma_grids: Vec<Grid>,
}

impl Kernels {
    pub fn of(device: Device) -> Result<Arc<Self>> {
        let mut loaded = LOADED.lock();
        loaded.retain(|(_, kernels)| kernels.strong_count() > 0);
        let mut known = loaded.iter().filter(|(owner, _)| *owner == device);
        if let Some(kernels) = known.find_map(|(_, kernels)| kernels.upgrade()) {
            return Ok(kernels);
        }
        let kernels = Arc::new(Self::load(device)?);
        loaded.push((device, Arc::downgrade(&kernels)));
        Ok(kernels)
    }

    fn load(device: Device) -> Result<Self> {
        let (_entered, mut module) = (device.enter()?, null_mut());
        let (name, built_with, driver) =
            (device.gpu.name()?, Release::OF_KERNELS, super::driver().release);
        // SAFETY: the image is a whole fatbin.
        unsafe { (api().cuModuleLoadData)(&mut module, FATBIN.0.as_ptr().cast()) }.or_cannot(
            format_args!("load the kernels on {name}, which are from {built_with}, with a driver for {driver}"),
        )?;
        let mut kernels = Self {
            device,
            module: module as usize,
            run: 0,
            shot: 0,
            quick: Default::default(),
            copy: 0,
            write: 0,
            rma: 0,
            land: 0,
            prove_switch: 0,
            launcher: Launcher::default(),
            multiprocessors: 0,
            resident_blocks: 0,
            resident_grids: Vec::new(),
            resident_rma_grids: Vec::new(),
        };
        // Asking for a function is what loads it when loading is lazy.
        kernels.run = kernels.function(c"oxccl_run")?;
        kernels.shot = kernels.function(c"oxccl_shot")?;
        kernels.copy = kernels.function(c"oxccl_copy")?;
        kernels.write = kernels.function(c"oxccl_write")?;
        kernels.rma = kernels.function(c"oxccl_rma")?;
        kernels.land = kernels.function(c"oxccl_land")?;
        kernels.prove_switch = kernels.function(c"oxccl_prove_switch")?;
        for (index, name) in QUICK_NAMES.iter().enumerate() {
            for size in 0..kernels.quick[index].len() {
                let name = CString::new(format!("oxccl_{name}_{}", 2 << size));
                kernels.quick[index][size] = kernels.function(&name.expect("it has no NUL"))?;
            }
        }
        kernels.launcher = Launcher::for_module_of(kernels.shot)?;

        kernels.multiprocessors = device.multiprocessors()?;
        kernels.resident_grids = kernels.resident_grids_of(kernels.run)?;
        kernels.resident_rma_grids = kernels.resident_grids_of(kernels.rma)?;
        kernels.resident_blocks = kernels.resident_grids[0].blocks;
        Ok(kernels)
    }

    fn resident_grids_of(&self, function: usize) -> Result<Vec<Grid>> {
        let grid_of = |threads: u32| {
            let (mut each, kernel) = (0, function as CUfunction);
            // SAFETY: the driver writes one integer.
            unsafe {
                (api().cuOccupancyMaxActiveBlocksPerMultiprocessor)(
                    &mut each,
                    kernel,
                    threads as _,
                    0,
                )
            }
            .or_cannot("find how many blocks fit on the GPU")?;
            Ok(Grid { blocks: each.cast_unsigned() * self.multiprocessors, threads })
        };
        (WARP.ilog2()..=MAX_THREADS.ilog2()).rev().map(|power| grid_of(1 << power)).collect()
    }

    /// Fails unless a launch can go on `stream` with all its blocks resident, which they must be to
    /// wait for each other. `probe` is an event of this context that may be overwritten.
    #[inline]
    pub fn check_stream(&self, stream: Stream, probe: &Event) -> Result<()> {
        let (context, gpu) = (stream.context()?, self.device.ordinal());
        if context == self.device.context() {
            return Ok(());
        }
        // A green context shares its events with its primary context, so trying is what tells.
        if stream.record(probe).is_err() {
            fail!(InvalidArgument, "the stream is not of the communicator's context on GPU {gpu}");
        }
        match super::multiprocessors_of(context) {
            Some(count) if count < self.multiprocessors => fail!(
                InvalidUsage,
                "the stream has {count} multiprocessors of GPU {gpu}, and the communicator was made \
                 for {}; make it while the stream's green context is current",
                self.multiprocessors
            ),
            _ => Ok(()),
        }
    }

    fn function(&self, name: &CStr) -> Result<usize> {
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the driver writes one handle.
        unsafe { (api().cuModuleGetFunction)(&mut function, self.module as _, name.as_ptr()) }
            .or_cannot(format_args!("load the kernel {name:?}"))?;
        Ok(function as usize)
    }

    /// Enqueues a store of `words`.
    ///
    /// # Safety
    /// The caller may overwrite that much memory at `destination` when the stream gets there.
    pub unsafe fn write(&self, stream: Stream, destination: Address, words: &[u64]) -> Result<()> {
        for (index, part) in words.chunks(WRITE_WORDS).enumerate() {
            let head = [destination + (index * WRITE_WORDS * WORD_BYTES) as u64, part.len() as u64];
            let grid = Grid { blocks: 1, threads: WARP };
            // SAFETY: these are a `WriteArgs`, and the caller vouches for the destination.
            unsafe { self.launch_words(self.write, stream, grid, &head, part) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The words are a list of copies, whose views are the kernel's to use when it runs.
    pub unsafe fn copy(&self, stream: Stream, grid: Grid, words: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.launch_work(self.copy, stream, grid, words, None) }
    }

    /// # Safety
    /// The track covers `grid`, and the shot names memory that is the kernel's to use when it runs.
    #[inline]
    pub unsafe fn shoot(&self, stream: Stream, grid: Grid, lone: &abi::LoneShot) -> Result<()> {
        // SAFETY: this is the kernel's argument, and the caller vouches for what it holds.
        unsafe {
            self.launcher.launch(self.shot, grid, stream, Start::Early, bytemuck::bytes_of(lone))
        }
    }

    /// # Safety
    /// As for [`Self::shoot`], with a shot that suits the `kernel`.
    #[inline]
    pub unsafe fn shoot_quickly(
        &self,
        stream: Stream,
        grid: Grid,
        kernel: QuickKernel,
        args: &abi::QuickArgs,
    ) -> Result<()> {
        let places = usize::from(args.track.ranks).next_power_of_two();
        let function = self.quick[kernel as usize][places.ilog2() as usize - 1];
        let used = offset_of!(abi::QuickArgs, places) + places * size_of::<abi::QuickPlace>();
        let bytes = &bytemuck::bytes_of(args)[..used];
        // SAFETY: the kernel has no more places, and the caller vouches for what they hold.
        unsafe { self.launcher.launch(function, grid, stream, Start::Early, bytes) }
    }

    /// Enqueues the work that `words` describe. With `spill` they are stored there first, and
    /// otherwise they travel with the launch.
    ///
    /// # Safety
    /// The words describe work for `grid`, and they and `spill` name memory that is the kernel's to
    /// use when it runs.
    #[inline]
    pub unsafe fn run(
        &self,
        stream: Stream,
        grid: Grid,
        words: &[u64],
        spill: Option<Address>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.launch_work(self.run, stream, grid, words, spill) }
    }

    /// # Safety
    /// As for [`Self::run`], with words that describe one-sided calls.
    pub unsafe fn rma(
        &self,
        stream: Stream,
        grid: Grid,
        words: &[u64],
        spill: Option<Address>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.launch_work(self.rma, stream, grid, words, spill) }
    }

    /// # Safety
    /// All GPUs of the team have bound memory at both addresses, and the results may be overwritten.
    pub unsafe fn prove_switch(&self, stream: Stream, proof: abi::SwitchProof) -> Result<()> {
        let (grid, bytes) = (Grid { blocks: 1, threads: WARP }, bytemuck::bytes_of(&proof));
        // SAFETY: this is the kernel's argument, and the caller vouches for what it holds.
        unsafe { self.launcher.launch(self.prove_switch, grid, stream, Start::InOrder, bytes) }
    }

    /// # Safety
    /// The memory, and the windows that the inbox names, are the kernel's to use when it runs.
    pub unsafe fn land(&self, stream: Stream, landing: abi::Landing) -> Result<()> {
        let grid = Grid { blocks: 1, threads: MAX_THREADS };
        // SAFETY: this is the kernel's argument, and the caller vouches for what it holds.
        unsafe {
            self.launcher.launch(
                self.land,
                grid,
                stream,
                Start::InOrder,
                bytemuck::bytes_of(&landing),
            )
        }
    }

    /// # Safety
    /// As for [`Self::run`], with a `function` that takes such words.
    #[inline]
    unsafe fn launch_work(
        &self,
        function: usize,
        stream: Stream,
        grid: Grid,
        words: &[u64],
        spill: Option<Address>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the address, and for the words. With these they are a `Work`.
        unsafe {
            let Some(address) = spill else {
                return self.launch_words(function, stream, grid, &[0], words);
            };
            self.write(stream, address, words)?;
            self.launch_words(function, stream, grid, &[address], &[])
        }
    }

    /// # Safety
    /// The argument of `function` starts with `head` and `words`. It reads no more, and may do what
    /// those say.
    #[inline]
    unsafe fn launch_words(
        &self,
        function: usize,
        stream: Stream,
        grid: Grid,
        head: &[u64],
        words: &[u64],
    ) -> Result<()> {
        let mut argument =
            SmallVec::<[u64; (INLINE_WORDS + 2).next_power_of_two()]>::from_slice(head);
        argument.extend_from_slice(words);
        // SAFETY: the caller vouches for it.
        unsafe {
            self.launcher.launch(
                function,
                grid,
                stream,
                Start::InOrder,
                bytemuck::cast_slice(&argument),
            )
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        if let Ok(_entered) = self.device.enter() {
            // SAFETY: the executors that held this have no work left.
            let _ = unsafe { (api().cuModuleUnload)(self.module as CUmodule) };
        }
    }
}

#[cfg(test)]
mod tests {
    const PTXAS_LOG: &str = include_str!(concat!(env!("OUT_DIR"), "/ptxas.log"));

    #[test]
    fn no_function_spills_or_has_a_stack() {
        if !crate::cuda::driver::has_kernels() {
            return oxccl_testing::skip("this build has no kernels");
        }
        assert!(PTXAS_LOG.contains("Function properties for oxccl_run"), "{PTXAS_LOG}");
        let frames: Vec<_> = PTXAS_LOG.lines().filter(|line| line.contains("spill")).collect();
        assert_eq!(frames.len(), PTXAS_LOG.matches("Function properties for").count());
        for frame in frames {
            let none = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert_eq!(frame.trim(), none, "{PTXAS_LOG}");
        }
    }
}

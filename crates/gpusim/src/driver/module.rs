//! Modules as loaded into a context, their kernels, and the checks on a launch.

use std::collections::HashMap;
use std::sync::Arc;

use gpusim_ptx::{Kernel, Launch, Module};
use parking_lot::Mutex;

use super::context::Context;
use super::device::{self, Multiprocessor};
use super::grid::Grid;
use super::memory::Transfer;
use super::{Driver, Handle, Image, Task};
use crate::error::{Code, Result, require};

pub struct LoadedModule {
    handle: Handle,
    pub context: Arc<Context>,
    pub code: Arc<Module>,
    globals: Arc<[u64]>,
    /// The handles given out so far, by kernel.
    functions: Mutex<HashMap<usize, Handle>>,
}

pub struct Function {
    pub module: Arc<LoadedModule>,
    index: usize,
    /// Set if the program has changed the limit.
    pub dynamic_shared_limit: Mutex<Option<usize>>,
}

pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    /// Whether it is a programmatic dependent launch.
    pub may_start_early: bool,
}

impl Shape {
    pub fn new(grid: [u32; 3], block: [u32; 3], dynamic_shared_bytes: usize) -> Self {
        Self { grid, block, dynamic_shared_bytes, may_start_early: false }
    }
}

impl LoadedModule {
    /// The address and size of a `__device__` or `__constant__` variable.
    pub fn global(&self, name: &str) -> Result<(u64, usize)> {
        let index = self
            .code
            .globals()
            .iter()
            .position(|global| global.name == name)
            .ok_or(Code::NotFound)?;
        Ok((self.globals[index], self.code.globals()[index].size))
    }
}

impl Function {
    pub fn kernel(&self) -> Kernel<'_> {
        self.module.code.kernel(self.index)
    }

    pub fn max_threads(&self) -> u32 {
        self.kernel()
            .max_threads
            .map_or(device::MAX_THREADS, |bound| bound.min(device::MAX_THREADS))
    }

    pub fn static_shared_bytes(&self) -> usize {
        self.module.code.static_shared_bytes(self.index)
    }

    pub fn max_dynamic_shared_bytes(&self) -> usize {
        let limit = *self.dynamic_shared_limit.lock();
        limit.unwrap_or_else(|| {
            device::DEFAULT_SHARED_BYTES.saturating_sub(self.static_shared_bytes())
        })
    }

    /// How many blocks fit on a multiprocessor: none, if they cannot be launched.
    pub fn occupancy(&self, driver: &Driver, threads: u32, dynamic_shared_bytes: usize) -> u32 {
        if !(1..=self.max_threads()).contains(&threads)
            || dynamic_shared_bytes > self.max_dynamic_shared_bytes()
        {
            return 0;
        }
        Multiprocessor::of(driver.machine())
            .occupancy(threads, self.static_shared_bytes() + dynamic_shared_bytes)
    }
}

impl Driver {
    pub fn load_module(&self, image: Image) -> Result<Handle> {
        let context = self.current()?;
        let code = image.module(self.machine())?;
        // As on hardware, a kernel that waits for one that has yet to be loaded waits for ever.
        context.synchronize();
        let mut space = self.memory.write();
        let globals =
            code.globals().iter().map(|global| space.allocate(&context, global.size.max(1) as u64));
        let globals = globals.collect::<Result<Arc<[u64]>>>()?;
        for (global, &address) in code.globals().iter().zip(&*globals) {
            Transfer::from_bytes(&space, address, global.initial_bytes(&globals))?.run();
        }
        Ok(self
            .modules
            .add(|handle| LoadedModule {
                handle,
                context,
                code,
                globals,
                functions: Mutex::default(),
            })
            .0)
    }

    pub fn unload_module(&self, handle: Handle) -> Result<()> {
        let module = self.modules.remove(handle)?;
        module.context.synchronize();
        self.functions.remove_where(|function| Arc::ptr_eq(&function.module, &module));
        module.globals.iter().try_for_each(|&address| self.memory.write().free(address))
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle> {
        let module = self.modules.get(module)?;
        let index = module.code.find_kernel(name).ok_or(Code::NotFound)?;
        let add = || {
            self.functions
                .add(|_| Function {
                    module: module.clone(),
                    index,
                    dynamic_shared_limit: Mutex::default(),
                })
                .0
        };
        Ok(*module.functions.lock().entry(index).or_insert_with(add))
    }

    pub fn launch(
        &self,
        function: &Function,
        shape: Shape,
        stream: Handle,
        params: Vec<u8>,
    ) -> Result<()> {
        let (context, stream, kernel) = (self.current()?, self.stream(stream)?, function.kernel());
        for (what, owner) in [("function", &function.module.context), ("stream", &stream.context)] {
            if owner.handle != context.handle {
                let (name, theirs, ours) = (kernel.name, owner.ordinal, context.ordinal);
                let cause = format!(
                    "launch of {name}: the {what} belongs to another context (device {theirs}) than the current one (device {ours})"
                );
                return Err(Code::InvalidHandle.because(cause));
            }
        }
        let Shape { grid, block, dynamic_shared_bytes, may_start_early } = shape;
        let within = |extents: [u32; 3], limits: [u32; 3]| {
            (0..3).all(|axis| (1..=limits[axis]).contains(&extents[axis]))
        };
        require(
            within(grid, device::MAX_GRID) && within(block, device::MAX_BLOCK),
            "a grid or block dimension is out of range",
        )?;
        let threads = block.iter().product();
        require(
            threads <= function.max_threads(),
            "the block has more threads than the kernel's launch bound or the device allows",
        )?;
        require(
            kernel.required_block.is_none_or(|required| required == block),
            "the kernel requires another block shape",
        )?;
        require(params.len() <= device::MAX_PARAM_BYTES, "the arguments are too large")?;
        let blocks_per_sm = function.occupancy(self, threads, dynamic_shared_bytes);
        require(blocks_per_sm > 0, "the block needs more shared memory than the function's limit")?;

        let (module, globals) = (function.module.code.clone(), function.module.globals.clone());
        let launch = Launch {
            module,
            kernel: function.index,
            globals,
            grid,
            block,
            dynamic_shared_bytes,
            params,
        };
        let (module, green) = (function.module.handle, stream.green.clone());
        let recipe = move |driver: &Driver| {
            driver.modules.get(module)?;
            Ok(Task::Kernel(Grid::new(
                launch.clone(),
                context.clone(),
                green.clone(),
                blocks_per_sm,
                may_start_early,
            )))
        };
        self.issue(&stream, recipe).map(drop)
    }
}

//! The kernels and variables that nvcc's start-up code registers. A fatbin is only read, and loaded into a
//! context, when something in it is first used there.

use std::array::from_fn;
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use parking_lot::Mutex;

use super::bind;
use super::memory::direction;
use crate::api::module::*;
use crate::api::transfer::copy;
use crate::api::{Array, Out, Text};
use crate::driver::module::Shape;
use crate::driver::{Handle, Image};
use crate::error::{Code, Result, require};

/// The address of nvcc's wrapper around a fatbin, which also serves as its handle.
type Fatbin = usize;

/// The fatbin and name of each kernel or variable, by the address of its stand-in on the host.
static SYMBOLS: Mutex<BTreeMap<usize, (Fatbin, String)>> = Mutex::new(BTreeMap::new());
/// The module of each fatbin in each context.
static MODULES: LazyLock<Mutex<HashMap<(Fatbin, Handle), Handle>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
#[repr(C)]
struct Dim3([u32; 3]);

/// The start of a `cudaFuncAttributes`. What follows it is about clusters.
#[repr(C)]
struct FunctionAttributes {
    /// Of shared, constant and local memory.
    bytes: [usize; 3],
    /// The most threads, the registers, the two versions, the cache mode and the most dynamic shared memory.
    numbers: [u32; 6],
}

type Configuration = (Dim3, Dim3, usize, Handle);

thread_local! {
    /// A stack, since a launch's arguments may launch kernels themselves.
    static CONFIGURATIONS: Cell<[Option<Configuration>; 4]> = const { Cell::new([None; 4]) };
}

/// The module in the current context that holds a registered symbol, and the symbol's name.
fn resolve(symbol: usize) -> Result<(Handle, String)> {
    let driver = bind()?;
    let found = SYMBOLS.lock().get(&symbol).cloned();
    let (fatbin, name) = found.ok_or_else(|| {
        Code::InvalidDeviceFunction.because("not a registered kernel or variable")
    })?;
    let key = (fatbin, driver.current()?.handle);
    // Resetting a device unloads its modules.
    let is_live = |module: &Handle| driver.modules.get(*module).is_ok();
    if let Some(module) = MODULES.lock().get(&key).copied().filter(is_live) {
        return Ok((module, name));
    }
    // Loading waits for this context's kernels, so it must not keep other threads from theirs.
    // SAFETY: a fatbin stays in memory until it is unregistered.
    let loaded = driver.load_module(unsafe { Image::at(fatbin as *const u8) })?;
    let mut modules = MODULES.lock();
    let module = modules.get(&key).copied().filter(is_live).unwrap_or(loaded);
    modules.insert(key, module);
    Ok((module, name))
}

fn function(symbol: usize) -> Result<Handle> {
    let (module, name) = resolve(symbol)?;
    bind()?.function(module, &name)
}

/// The address of `len` bytes at `offset` in a variable.
fn variable(symbol: usize, offset: usize, len: usize) -> Result<u64> {
    let (module, name) = resolve(symbol)?;
    let (address, size) = bind()?.modules.get(module)?.global(&name)?;
    require(offset.saturating_add(len) <= size, "the range is outside the variable")?;
    Ok(address + offset as u64)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(fatbin: Fatbin) -> Fatbin {
    fatbin
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_: Fatbin) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(_: Fatbin) -> bool {
    true
}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(fatbin: Fatbin) {
    SYMBOLS.lock().retain(|_, symbol| symbol.0 != fatbin);
    MODULES.lock().retain(|key, _| key.0 != fatbin);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(fatbin: Fatbin, symbol: usize, _: usize, name: Text) {
    SYMBOLS.lock().insert(symbol, (fatbin, name.get().unwrap_or_default().into()));
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(fatbin: Fatbin, symbol: usize, _: usize, name: Text) {
    __cudaRegisterFunction(fatbin, symbol, 0, name);
}

runtime! {
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: usize, stream: Handle) {
        let [first, second, third, overflow] = CONFIGURATIONS.get();
        require(overflow.is_none(), "launches are nested too deeply")?;
        CONFIGURATIONS.set([Some((grid, block, shared_bytes, stream)), first, second, third]);
        Ok(())
    }

    fn __cudaPopCallConfiguration(grid: Out<Dim3>, block: Out<Dim3>, shared_bytes: Out<usize>, stream: Out<Handle>) {
        let [top, second, third, fourth] = CONFIGURATIONS.get();
        CONFIGURATIONS.set([second, third, fourth, None]);
        let top = top.ok_or_else(|| Code::InvalidValue.because("no launch was configured"))?;
        grid.set(top.0).and(block.set(top.1)).and(shared_bytes.set(top.2)).and(stream.set(top.3))
    }

    fn __cudaGetKernel(kernel: Out<usize>, symbol: usize) {
        kernel.set(symbol)
    }

    fn __cudaLaunchKernel(symbol: usize, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: usize, stream: Handle) {
        cudaLaunchKernel(symbol, grid, block, arguments, shared_bytes, stream).check()
    }

    fn cudaLaunchKernel(symbol: usize, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: usize, stream: Handle) {
        let shape = Shape::new(grid.0, block.0, shared_bytes);
        launch(function(symbol)?, shape, stream, arguments, Array(std::ptr::null()))
    }

    fn cudaGetFuncBySymbol(handle: Out<Handle>, symbol: usize) {
        handle.set(function(symbol)?)
    }

    fn cudaFuncGetAttributes(attributes: Out<FunctionAttributes>, symbol: usize) {
        let (driver, handle) = (bind()?, function(symbol)?);
        let function = driver.functions.get(handle)?;
        let values = [1, 2, 3, 0, 4, 5, 6, 7, 8].map(|number| function_attribute(driver, &function, number));
        let values = values.into_iter().collect::<Result<Vec<_>>>()?;
        attributes.set(FunctionAttributes { bytes: from_fn(|at| values[at] as usize), numbers: from_fn(|at| values[3 + at]) })
    }

    fn cudaFuncSetAttribute(symbol: usize, attribute: i32, value: i32) {
        cuFuncSetAttribute(function(symbol)?, attribute, value).check()
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<u32>, symbol: usize, threads: i32, shared_bytes: usize) {
        cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function(symbol)?, threads, shared_bytes).check()
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: Out<u32>, symbol: usize, threads: i32, shared_bytes: usize) {
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, symbol, threads, shared_bytes).check()
    }

    fn cudaGetSymbolAddress(address: Out<u64>, symbol: usize) {
        address.set(variable(symbol, 0, 0)?)
    }

    fn cudaMemcpyToSymbol(symbol: usize, source: u64, len: usize, offset: usize, kind: u32) {
        copy(variable(symbol, offset, len)?, source, len, direction(kind as usize)?, None)
    }

    fn cudaMemcpyFromSymbol(target: u64, symbol: usize, len: usize, offset: usize, kind: u32) {
        copy(target, variable(symbol, offset, len)?, len, direction(kind as usize)?, None)
    }
}

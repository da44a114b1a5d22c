//! Modules, functions and launches.

use gpusim_ptx::Kernel;

use super::{Array, Out, Text, unsupported};
use crate::driver::device::{Multiprocessor, REGISTERS_PER_THREAD};
use crate::driver::module::{Function, Shape};
use crate::driver::{Driver, Handle, Image, driver};
use crate::error::{Code, Result, require};

/// A pointer to each argument of a kernel.
pub(super) type Arguments = Array<Array<u8>>;

const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;

/// Packs the arguments, or takes them ready packed from the key-value list `extra`.
fn pack(kernel: &Kernel, arguments: Arguments, extra: Array<usize>) -> Result<Vec<u8>> {
    const BUFFER_POINTER: usize = 1;
    const BUFFER_SIZE: usize = 2;
    let mut packed = vec![gpusim_ptx::GARBAGE; kernel.param_bytes];
    if extra.0.is_null() {
        for (param, argument) in kernel.params.iter().zip(arguments.get(kernel.params.len())?) {
            packed[param.range()].copy_from_slice(argument.get(param.size)?);
        }
        return Ok(packed);
    }
    require(arguments.0.is_null(), "the arguments are given twice")?;
    let (&[BUFFER_POINTER, buffer, BUFFER_SIZE, size]
    | &[BUFFER_SIZE, size, BUFFER_POINTER, buffer]) = extra.get(4)?
    else {
        return Err(Code::InvalidValue.because("`extra` must give a buffer and its size"));
    };
    let size = Array(size as *const usize).get(1)?[0];
    require(size <= packed.len(), "the buffer is longer than the kernel's parameters")?;
    packed[..size].copy_from_slice(Array(buffer as *const u8).get(size)?);
    Ok(packed)
}

pub(super) fn launch(
    function: Handle,
    shape: Shape,
    stream: Handle,
    arguments: Arguments,
    extra: Array<usize>,
) -> Result<()> {
    let driver = driver()?;
    let function = driver.functions.get(function)?;
    driver.launch(&function, shape, stream, pack(&function.kernel(), arguments, extra)?)
}

/// The value of a `CUfunction_attribute`.
pub(super) fn function_attribute(driver: &Driver, function: &Function, number: i32) -> Result<u32> {
    Ok(match number {
        0 => function.max_threads(),
        1 => function.static_shared_bytes() as u32,
        2 | 3 | 7 => 0, // constant memory, local memory and cache mode, which only ptxas knows
        4 => REGISTERS_PER_THREAD,
        5 => function.module.code.target(),
        6 => driver.machine().compute_capability,
        MAX_DYNAMIC_SHARED_BYTES => function.max_dynamic_shared_bytes() as u32,
        _ => return unsupported(&format!("function attribute {number}")).map(|()| 0),
    })
}

exports! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const u8) {
        require(!image.is_null(), "the image is null")?;
        // SAFETY: by CUDA's contract it is a whole image.
        module.set(driver()?.load_module(unsafe { Image::at(image) })?)
    }

    fn cuModuleLoadFatBinary(module: Out<Handle>, image: *const u8) {
        cuModuleLoadData(module, image).check()
    }

    fn cuModuleLoad(module: Out<Handle>, path: Text) {
        let image = std::fs::read(path.get()?).map_err(|error| Code::FileNotFound.because(error.to_string()))?;
        module.set(driver()?.load_module(Image(vec![&image]))?)
    }

    fn cuModuleUnload(module: Handle) {
        driver()?.unload_module(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: Text) {
        function.set(driver()?.function(module, name.get()?)?)
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, size: Out<usize>, module: Handle, name: Text) {
        let global = driver()?.modules.get(module)?.global(name.get()?)?;
        address.set_if_wanted(global.0);
        size.set_if_wanted(global.1);
        Ok(())
    }

    fn cuFuncLoad(function: Handle) {
        driver()?.functions.get(function).map(drop)
    }

    fn cuFuncGetAttribute(value: Out<u32>, attribute: i32, function: Handle) {
        let driver = driver()?;
        value.set(function_attribute(driver, &*driver.functions.get(function)?, attribute)?)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) {
        const PREFERRED_CARVEOUT: i32 = 9;
        let driver = driver()?;
        let function = driver.functions.get(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_BYTES => {
                let room = Multiprocessor::of(driver.machine()).max_shared_bytes_per_block().saturating_sub(function.static_shared_bytes());
                require(value as usize <= room, "the device has less shared memory than that")?;
                *function.dynamic_shared_limit.lock() = Some(value as usize);
                Ok(())
            }
            PREFERRED_CARVEOUT => require((-1..=100).contains(&value), "not a percentage"),
            _ => unsupported(&format!("setting function attribute {attribute}")),
        }
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<u32>, function: Handle, threads: i32, shared_bytes: usize) {
        require(threads > 0, "the block has no threads")?;
        let driver = driver()?;
        blocks.set(driver.functions.get(function)?.occupancy(driver, threads as u32, shared_bytes))
    }

    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32,
        stream: Handle,
        arguments: Arguments,
        extra: Array<usize>,
    ) {
        let shape = Shape::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes as usize);
        launch(function, shape, stream, arguments, extra)
    }
}

//! The part of `build.rs` that makes a fatbin with the tools in NVIDIA's CUDA 12 wheels.
//!
//! Code from CUDA 13 does not load on a CUDA 12 driver, and PyPI has no nvcc before 13. It does have
//! the three stages that nvcc would run: NVRTC gives PTX, ptxas machine code, and nvFatbin packs both.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::ptr::null_mut;

use libloading::Library;

use crate::{LANGUAGE, MAIN_SOURCE, Result, Targets, run};

pub const PTXAS: &str = "cuda_nvcc/bin/ptxas";

/// NVRTC has no C library, so these stand for the two headers that the kernels use.
const HEADERS: [(&str, &str); 2] = [
    ("stddef.h", "#define offsetof(type, field) __INTADDR__(&static_cast<type*>(nullptr)->field)"),
    (
        "stdint.h",
        "using int8_t = signed char; using uint8_t = unsigned char; \
         using int16_t = short; using uint16_t = unsigned short; \
         using int32_t = int; using uint32_t = unsigned; \
         using int64_t = long; using uint64_t = unsigned long;",
    ),
];

type Handle = *mut c_void;
type Text = *const c_char;

/// Calls a C function that returns zero on success. Each argument is given with its declared type.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?;
        match function($($argument),*) {
            0 => Ok(()),
            code => Err(format!("{} failed with code {code}", stringify!($name))),
        }
    }};
}

/// Writes `fatbin`, and returns what ptxas printed. `wheels` is the `nvidia` folder of the wheels.
pub fn compile(wheels: &Path, targets: &Targets, fatbin: &Path) -> Result<String> {
    let compiled = side_by_side(targets, |(&virtual_architecture, architectures)| {
        let ptx = without_unused_variables(&translate(wheels, virtual_architecture)?);
        let ptx_file = fatbin.with_extension(format!("{virtual_architecture}.ptx"));
        fs::write(&ptx_file, &ptx)?;
        let cubins = side_by_side(architectures, |&it| assemble(wheels, &ptx_file, it))?;
        Ok((ptx, cubins))
    })?;
    // SAFETY: NVIDIA's libraries may be loaded at any time.
    let packer = unsafe { Library::new(wheels.join("nvfatbin/lib/libnvfatbin.so.12")) }?;
    let (mut handle, mut log, name) = (null_mut(), String::new(), c"oxccl".as_ptr());
    // SAFETY: the types are those of nvFatbin.h, and each buffer has the size that goes with it.
    let packed = unsafe {
        call!(packer.nvFatbinCreate(&mut handle => *mut Handle, [c"-64".as_ptr()].as_ptr() => *const Text, 1 => usize))?;
        for ((virtual_architecture, architectures), (ptx, cubins)) in targets.iter().zip(compiled) {
            for (architecture, (cubin, printed)) in architectures.iter().zip(cubins) {
                log += &printed;
                let number = CString::new(architecture.to_string())?;
                call!(packer.nvFatbinAddCubin(
                    handle => Handle, cubin.as_ptr() => *const u8, cubin.len() => usize,
                    number.as_ptr() => Text, name => Text
                ))?;
            }
            let (ptx, number) =
                (CString::new(ptx)?, CString::new(virtual_architecture.to_string())?);
            call!(packer.nvFatbinAddPTX(
                handle => Handle, ptx.as_ptr() => Text, ptx.count_bytes() + 1 => usize,
                number.as_ptr() => Text, name => Text, c"".as_ptr() => Text
            ))?;
        }
        fetch(&packer, handle, "nvFatbinSize", "nvFatbinGet")?
    };
    fs::write(fatbin, packed)?;
    Ok(log)
}

/// Gives each item a thread, since one architecture takes about a minute.
fn side_by_side<Item: Send, T: Send>(
    items: impl IntoIterator<Item = Item>,
    work: impl Fn(Item) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().expect("the work does not panic")).collect()
    })
}

/// Gives the machine code, and what ptxas printed.
fn assemble(wheels: &Path, ptx_file: &Path, architecture: u32) -> Result<(Vec<u8>, String)> {
    let cubin_file = ptx_file.with_extension(format!("{architecture}.cubin"));
    let mut ptxas = Command::new(wheels.join(PTXAS));
    ptxas.args(["-v", &format!("-arch=sm_{architecture}"), "-o"]);
    let printed = run(ptxas.args([&cubin_file, ptx_file]))?;
    Ok((fs::read(cubin_file)?, printed))
}

/// Compiles the kernels to PTX.
fn translate(wheels: &Path, architecture: u32) -> Result<String> {
    // SAFETY: NVIDIA's libraries may be loaded at any time.
    let nvrtc = unsafe { Library::new(wheels.join("cuda_nvrtc/lib/libnvrtc.so.12")) }?;
    let strings = |texts: &[&str]| -> Result<(Vec<Text>, Vec<CString>)> {
        let owned =
            texts.iter().map(|&text| Ok(CString::new(text)?)).collect::<Result<Vec<_>>>()?;
        Ok((owned.iter().map(|text| text.as_ptr()).collect(), owned))
    };
    let (names, _names) = strings(&HEADERS.map(|(name, _)| name))?;
    let (headers, _headers) = strings(&HEADERS.map(|(_, text)| text))?;
    let (source, _source) = strings(&[&fs::read_to_string(MAIN_SOURCE)?, MAIN_SOURCE])?;
    let (options, _options) = strings(&[
        LANGUAGE,
        // NVRTC would otherwise take a generic lambda for host code.
        "-default-device",
        &format!("-arch=compute_{architecture}"),
        &format!("-I{}", wheels.join("cuda_runtime/include").display()),
    ])?;
    let mut program = null_mut();
    // SAFETY: the types are those of nvrtc.h, and the strings outlive the calls.
    unsafe {
        call!(nvrtc.nvrtcCreateProgram(
            &mut program => *mut Handle, source[0] => Text, source[1] => Text,
            HEADERS.len() as c_int => c_int, headers.as_ptr() => *const Text, names.as_ptr() => *const Text
        ))?;
        let compiled = call!(nvrtc.nvrtcCompileProgram(
            program => Handle, options.len() as c_int => c_int, options.as_ptr() => *const Text
        ));
        let text = |size, get| -> Result<String> {
            Ok(CString::from_vec_with_nul(fetch(&nvrtc, program, size, get)?)?.into_string()?)
        };
        match compiled {
            Ok(()) => text("nvrtcGetPTXSize", "nvrtcGetPTX"),
            Err(cause) => {
                Err(format!("{cause}:\n{}", text("nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?))?
            }
        }
    }
}

/// With `-default-device` every `constexpr` is also a variable, which would take GPU memory.
fn without_unused_variables(ptx: &str) -> String {
    let is_unused = |line: &str| {
        let mut words = line.split([' ', ';', '[']);
        line.starts_with(".global ")
            && words
                .find(|word| word.starts_with("_Z"))
                .is_some_and(|name| ptx.matches(name).count() == 1)
    };
    ptx.split_inclusive('\n').filter(|line| !is_unused(line)).collect()
}

/// # Safety
/// The two functions take `handle`. The first gives the size of what the second writes.
unsafe fn fetch(library: &Library, handle: Handle, size: &str, get: &str) -> Result<Vec<u8>> {
    type Getter = unsafe extern "C" fn(Handle, *mut c_void) -> c_int;
    // SAFETY: both have that form, and each is given room for what it writes.
    let ask = |name: &str, result| match unsafe { library.get::<Getter>(name)?(handle, result) } {
        0 => Result::Ok(()),
        code => Err(format!("{name} failed with code {code}"))?,
    };
    let mut length = 0_usize;
    ask(size, (&raw mut length).cast())?;
    let mut bytes = vec![0_u8; length];
    ask(get, bytes.as_mut_ptr().cast()).map(|()| bytes)
}

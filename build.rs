//! Gives the library its soname and compiles its CUDA kernels and its one C file.

#[path = "tools/packaging/link.rs"]
mod link;
#[path = "kernels/nvrtc.rs"]
mod nvrtc;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// The architectures to make machine code for, by that of the PTX that they are made from.
type Targets = BTreeMap<u32, Vec<u32>>;

const PLUGIN_LOGGER: &str = "src/transport/plugin/logger.c";
const SOURCES: &str = "kernels";
const MAIN_SOURCE: &str = "kernels/oxccl.cu";
const LANGUAGE: &str = "-std=c++17";
const FATBIN: &str = "kernels.fatbin";
const LOG: &str = "ptxas.log";
const RELEASE_ARCHITECTURES: &[u32] = &[75, 80, 90, 100, 120];
const DEVELOPMENT_ARCHITECTURES: &[u32] = &[90];
/// Lanes of a warp wait for each other, which takes Volta's scheduling.
const OLDEST: u32 = 70;
/// The kernels use nothing newer, so later architectures share its PTX.
const NEWEST_PTX: u32 = 90;

fn main() {
    link::main();
    // Programs linked against NCCL ask the loader for this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // The control thread may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // The tables that put lines in a backtrace would be most of the file.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--compress-debug-sections=zlib");
    println!("cargo::rustc-check-cfg=cfg(fuzzing)");
    println!("cargo::rerun-if-changed={PLUGIN_LOGGER}");
    cc::Build::new().file(PLUGIN_LOGGER).compile("plugin_logger");
    if let Err(cause) = build_kernels() {
        for line in format!("cannot build the CUDA kernels: {cause}").lines() {
            println!("cargo::error={line}");
        }
    }
}

/// Compiles `kernels/` into `kernels.fatbin` and `ptxas.log` in `OUT_DIR`. Without a compiler both
/// are empty.
fn build_kernels() -> Result<()> {
    println!("cargo::rerun-if-changed={SOURCES}");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let Some(compiler) = Compiler::find() else {
        println!("cargo::rustc-env=OXCCL_BUILT_WITH_CUDA=0");
        println!(
            "cargo::warning=nvcc was not found through NVCC, CUDA_HOME or PATH; \
             this build of oxccl will work on host memory only"
        );
        // Only here: PATH changes far more often than the nvcc that it leads to.
        println!("cargo::rerun-if-env-changed=PATH");
        return Ok([FATBIN, LOG].into_iter().try_for_each(|name| fs::write(out.join(name), ""))?);
    };
    let version = run(Command::new(compiler.program()).arg("--version"))?;
    let release = release_of(&version).ok_or_else(|| format!("no CUDA release in {version:?}"))?;
    println!("cargo::rustc-env=OXCCL_BUILT_WITH_CUDA={release}");
    let mut targets = Targets::new();
    for number in architectures(&compiler.known_architectures()?)? {
        targets.entry(number.min(NEWEST_PTX)).or_default().push(number);
    }

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out, and differs between check, clippy and test.
    let target = out.ancestors().nth(4).unwrap_or(&out);
    let cached = target.join("oxccl-kernels").join(digest(&version, &targets)?);
    fs::create_dir_all(&cached)?;
    let lock = File::create(cached.join("lock"))?;
    lock.lock()?;
    // The log is written last, so it marks an entry as complete.
    if !cached.join(LOG).exists() {
        fs::write(cached.join(LOG), compiler.compile(&targets, &cached.join(FATBIN))?)?;
    }
    for name in [FATBIN, LOG] {
        fs::copy(cached.join(name), out.join(name))?;
    }
    Ok(())
}

fn variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var_os(name).filter(|value| !value.is_empty())
}

enum Compiler {
    Nvcc(PathBuf),
    /// The `nvidia` folder of the CUDA 12 wheels, which `make` and pip fetch.
    Nvrtc(PathBuf),
}

impl Compiler {
    fn find() -> Option<Self> {
        if let Some(wheels) = variable("OXCCL_NVRTC") {
            return Some(Self::Nvrtc(wheels.into()));
        }
        let (named, home) = (variable("NVCC"), variable("CUDA_HOME"));
        let in_home = home.map(|home| Path::new(&home).join("bin"));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders = in_home.into_iter().chain(std::env::split_paths(&path));
        let mut found = folders.map(|folder| folder.join("nvcc")).filter(|nvcc| nvcc.is_file());
        named.map(PathBuf::from).or_else(|| found.next()).map(Self::Nvcc)
    }

    fn program(&self) -> PathBuf {
        match self {
            Self::Nvcc(nvcc) => nvcc.clone(),
            Self::Nvrtc(wheels) => wheels.join(nvrtc::PTXAS),
        }
    }

    /// The help of both nvcc and ptxas lists them, in quotes.
    fn known_architectures(&self) -> Result<BTreeSet<u32>> {
        let help = run(Command::new(self.program()).arg("--help"))?;
        Ok(help.split('\'').filter(|word| word.starts_with("sm_")).filter_map(number_of).collect())
    }

    /// Writes `fatbin`, and returns what ptxas printed.
    fn compile(&self, targets: &Targets, fatbin: &Path) -> Result<String> {
        let mut nvcc = match self {
            Self::Nvcc(nvcc) => Command::new(nvcc),
            Self::Nvrtc(wheels) => return nvrtc::compile(wheels, targets, fatbin),
        };
        for (ptx, numbers) in targets {
            let cubins: String = numbers.iter().map(|number| format!(",sm_{number}")).collect();
            nvcc.arg(format!("-gencode=arch=compute_{ptx},code=[compute_{ptx}{cubins}]"));
        }
        run(nvcc.args(["-fatbin", LANGUAGE, "-Xptxas=-v", MAIN_SOURCE, "-o"]).arg(fatbin))
    }
}

/// Finds the CUDA release in what `--version` prints, and numbers it as `cuDriverGetVersion` does.
fn release_of(version: &str) -> Option<u32> {
    let (major, minor) = version.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some(1000 * major.parse::<u32>().ok()? + 10 * minor.parse::<u32>().ok()?)
}

fn architectures(known: &BTreeSet<u32>) -> Result<BTreeSet<u32>> {
    let Some(list) = variable("OXCCL_CUDA_ARCHS") else {
        let release = std::env::var("PROFILE").is_ok_and(|profile| profile == "release");
        let wanted = if release { RELEASE_ARCHITECTURES } else { DEVELOPMENT_ARCHITECTURES };
        return Ok(wanted.iter().copied().filter(|number| known.contains(number)).collect());
    };
    let list = list.to_string_lossy();
    let names = list.split([',', ';', ' ']).filter(|name| !name.is_empty());
    let usable =
        |name| number_of(name).filter(|number| *number >= OLDEST && known.contains(number));
    match names.map(usable).collect::<Option<BTreeSet<_>>>() {
        Some(numbers) if !numbers.is_empty() => Ok(numbers),
        _ => Err(format!(
            "OXCCL_CUDA_ARCHS={list:?} is not a list from {known:?}, {OLDEST} or above"
        ))?,
    }
}

fn number_of(architecture: &str) -> Option<u32> {
    architecture.trim().trim_start_matches("sm_").parse().ok()
}

/// A hash of all that the output depends on.
fn digest(version: &str, targets: &Targets) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{version}{targets:?}").as_bytes()).update(include_bytes!("build.rs"));
    let files = fs::read_dir(SOURCES)?.map(|entry| Ok(entry?.path()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.sort();
    for file in files {
        hasher.update(file.as_os_str().as_encoded_bytes()).update(&fs::read(&file)?);
    }
    Ok(hasher.finalize().to_hex()[..32].to_owned())
}

/// Returns all that the command printed.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|cause| format!("{command:?}: {cause}"))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(printed) } else { Err(format!("{command:?}:\n{printed}"))? }
}

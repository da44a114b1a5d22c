//! Installs the launcher beside its shared object, and builds the CUDA programs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{env, fs};

/// `cargo test` leaves the fresh shared object in `deps`, and not beside the launcher.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpusim");
    let launcher = Path::new(env!("CARGO_BIN_EXE_gpusim"));
    fs::create_dir_all(&folder).unwrap();
    let library = launcher.with_file_name("deps/libgpusim.so");
    // nvcc links relocatable code only if it may add `-lcudart`, a name that its wheel lacks.
    for (file, name) in
        [(launcher, "gpusim"), (&library, "libgpusim.so"), (&library, "libcudart.so")]
    {
        let installed = folder.join(name);
        let _ = fs::remove_file(&installed);
        fs::hard_link(file, installed).unwrap();
    }
    folder
});

pub fn gpusim(options: &str) -> Command {
    let mut command = Command::new(FOLDER.join("gpusim"));
    command.args(options.split_whitespace()).arg("--").env_remove("CUDA_VISIBLE_DEVICES");
    command
}

pub fn nvcc() -> Option<PathBuf> {
    let in_home = || Some(Path::new(&env::var_os("CUDA_HOME")?).join("bin/nvcc"));
    let on_path = || {
        env::split_paths(&env::var_os("PATH")?)
            .map(|folder| folder.join("nvcc"))
            .find(|path| path.exists())
    };
    env::var_os("NVCC").map(PathBuf::from).or_else(in_home).or_else(on_path)
}

/// Builds a program unless one from the same sources is there. It is linked to NVIDIA's runtime.
fn build(nvcc: &Path, name: &str, flags: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cuda");
    let units = if name == "linked" { vec!["linked/main", "linked/other"] } else { vec![name] };
    let sources: Vec<_> = units.iter().map(|unit| folder.join(unit).with_extension("cu")).collect();
    let mut hasher = DefaultHasher::new();
    (nvcc, flags).hash(&mut hasher);
    for path in sources.iter().chain([&folder.join("harness.cuh")]) {
        fs::read(path).unwrap().hash(&mut hasher);
    }
    let program = FOLDER.join(format!("{name}-{:x}", hasher.finish()));
    if !program.exists() {
        let toolkit = fs::canonicalize(nvcc).unwrap().with_file_name("..");
        let search = |folder: PathBuf| [OsString::from("-L"), folder.into()];
        let mut command = Command::new(nvcc);
        command
            .args(["-std=c++17", "-cudart=shared", "-cudadevrt=none"])
            .args(flags.split(' '))
            .args(sources);
        command.args(
            [toolkit.join("lib"), toolkit.join("lib64"), FOLDER.clone()].map(search).as_flattened(),
        );
        let unfinished = program.with_extension("tmp");
        let output = command
            .args(["-l:libcudart.so.13", "-lgpusim", "-o"])
            .arg(&unfinished)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(unfinished, &program).unwrap();
    }
    program
}

/// The command that runs one case of a program, or nothing (and a notice) if there is no nvcc.
pub fn case(program: &'static str, case: &str, options: &str) -> Option<Command> {
    static BUILT: Mutex<BTreeMap<&str, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
    let Some(nvcc) = nvcc() else {
        oxccl_testing::skip("nvcc was not found");
        return None;
    };
    let flags = match program {
        "language" => {
            "-gencode=arch=compute_75,code=compute_75 -gencode=arch=compute_90,code=compute_90 -gencode=arch=compute_120,code=compute_120"
        }
        "linked" => "-arch=sm_80 -rdc=true",
        "api" => "-arch=sm_75 --no-compress -lineinfo",
        "multicast" => "-arch=sm_90",
        _ => "-arch=sm_80",
    };
    let built = BUILT.lock().unwrap().entry(program).or_default().clone();
    let mut command = gpusim(options);
    command.arg(built.get_or_init(|| build(&nvcc, program, flags))).arg(case);
    Some(command)
}

/// Runs a command, checks its exit status, and returns its standard output and error.
pub fn finish(command: &mut Command, expected: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(expected), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

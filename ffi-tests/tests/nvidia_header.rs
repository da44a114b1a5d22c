//! Our header against the one in NVIDIA's wheel.
//!
//! bindgen and the preprocessor list what NVIDIA's declares. A C++ program that prints the value,
//! layout or type of each is then compiled with either header, and the outputs are compared.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::*;
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(300);

/// Of NVIDIA's device-side header, which ours has only this part of.
const PROPERTIES: &str = "ncclCommProperties|ncclCommQueryProperties";
const PROPERTIES_INITIALIZER: &str = "NCCL_COMM_PROPERTIES_INITIALIZER";

const PRELUDE: &str = r#"
#include <nccl.h>
#if __has_include(<nccl_device/host.h>)
#include <nccl_device/host.h>
#endif
#include <cstddef>
#include <iostream>
#include <type_traits>
#include <typeinfo>

#define VALUE(x) std::cout << #x << " = " << (x) << ", " << typeid(x).name() << '\n';
#define FUNCTION(f) std::cout << #f << ": " << typeid(f).name() << '\n';
#define TYPE(T) std::cout << #T << ": " << sizeof(T) << " aligned to " << alignof(T) << '\n';
#define FIELD(T, f) \
  std::cout << #T "." #f << ": " << sizeof(T::f) << " at " << offsetof(T, f) << ", " \
            << kind<std::remove_cv_t<decltype(T::f)>>() << '\n';
// Static, so that the padding is zero.
#define INITIALIZER(T, x) { \
  static const T value = x; \
  std::cout << #x << " ="; \
  for (size_t at = 0; at < sizeof value; at++) std::cout << ' ' << +((unsigned char*)&value)[at]; \
  std::cout << '\n'; }

template <typename T> const char* kind() { return typeid(std::conditional_t<std::is_enum_v<T>, int, T>).name(); }
"#;

struct Headers {
    nvidia: PathBuf,
    cuda: PathBuf,
}

impl Headers {
    fn compiler(&self, folder: &Path) -> Command {
        let mut command = Command::new("c++");
        command.args(["-std=c++17", "-w", "-DNCCL_OS_LINUX", "-I"]).arg(folder);
        command.arg("-isystem").arg(&self.cuda);
        command
    }

    /// A statement for each enumerator, type, field and function.
    fn declarations(&self) -> Vec<String> {
        let builtin = run_to_success(Command::new("cc").arg("-print-file-name=include"), DEADLINE);
        let bindings = bindgen::builder()
            .header_contents("all.h", "#include <nccl.h>\n#include <nccl_device/host.h>")
            .clang_args(["-DNCCL_OS_LINUX", "-include", "stdbool.h", "-isystem", builtin.trim()])
            .clang_args([&self.nvidia, &self.cuda].map(|at| format!("-I{}", at.display())))
            .allowlist_file(r".*/nccl\.h")
            .allowlist_item(PROPERTIES)
            .allowlist_recursively(false)
            .prepend_enum_name(false)
            .generate_comments(false)
            .layout_tests(false)
            .generate()
            .unwrap()
            .to_string();

        // bindgen makes up names for nested anonymous types, which C++ reaches through a field.
        let mut spellings = HashMap::new();
        let (mut statements, mut owner) = (Vec::new(), String::new());
        for line in bindings.lines().filter(|line| !line.contains("_dummy")) {
            let words: Vec<_> =
                line.split([' ', ':', ',', '(', ';']).filter(|word| !word.is_empty()).collect();
            statements.push(match words[..] {
                ["pub", "const", name, ..] => format!("VALUE({name})"),
                ["pub", "fn", name, ..] => format!("FUNCTION({name})"),
                ["pub", "type", name, ..] => format!("TYPE({name})"),
                ["pub", "struct" | "union", name, ..] => {
                    owner = spellings.remove(name).unwrap_or_else(|| name.to_owned());
                    continue;
                }
                ["pub", field, kind, ..] => {
                    spellings.extend(
                        kind.contains("__bindgen_ty")
                            .then(|| (kind.to_owned(), format!("decltype({owner}::{field})"))),
                    );
                    format!("TYPE({owner}) FIELD({owner}, {field})")
                }
                _ => continue,
            });
        }
        statements
    }

    /// A statement for each macro with a value, of which bindgen understands only the plain ones.
    fn macros(&self) -> Vec<String> {
        let mut preprocess = self.compiler(&self.nvidia);
        preprocess.args(["-E", "-dM", "-x", "c++"]).arg(self.nvidia.join("nccl.h"));
        let defined = run_to_success(&mut preprocess, DEADLINE);
        let statement = |line: &str| {
            let (name, value) = line.strip_prefix("#define ")?.split_once(' ')?;
            let initialized =
                value.split_once("sizeof(").and_then(|(_, rest)| rest.split_once(')'));
            Some(match (name, initialized) {
                _ if !name.starts_with("NCCL_") || value.is_empty() => return None,
                ("NCCL_VERSION(X,Y,Z)", _) => {
                    "VALUE(NCCL_VERSION(2, 8, 4)) VALUE(NCCL_VERSION(2, 9, 1))".into()
                }
                (_, Some((kind, _))) => format!("INITIALIZER({kind}, {name})"),
                _ => format!("VALUE({name})"),
            })
        };
        let properties = format!("INITIALIZER(ncclCommProperties_t, {PROPERTIES_INITIALIZER})");
        defined.lines().filter_map(statement).chain([properties]).collect()
    }
}

#[test]
fn every_constant_layout_and_signature_is_nvidias() {
    let Some(nvidia) = tool("OXCCL_TEST_NVIDIA_HEADERS") else { return };
    let Some(toolkit) = cuda_toolkit() else { return skip("NVIDIA's header needs CUDA's") };
    let headers = Headers { nvidia, cuda: toolkit.join("include") };
    let statements = [headers.declarations(), headers.macros()].concat().join("\n");
    let folder = TempDir::new().unwrap();
    let (source, probe) = (folder.path().join("probe.cc"), folder.path().join("probe"));
    fs::write(&source, format!("{PRELUDE}\nint main() {{\n{statements}\n}}\n")).unwrap();

    // A name that ours lacks fails to compile.
    let [theirs, ours] = [&headers.nvidia, &repository().join("include")].map(|header| {
        run_to_success(headers.compiler(header).arg(&source).arg("-o").arg(&probe), DEADLINE);
        run_to_success(&mut Command::new(&probe), DEADLINE)
    });
    let differences: Vec<_> = theirs.lines().zip(ours.lines()).filter(|(a, b)| a != b).collect();
    assert!(differences.is_empty(), "NVIDIA's, then ours: {differences:#?}");

    // One of each kind, to show that the listing reaches it.
    for fact in [
        "ncclTimeout = 8",
        "NCCL_CONFIG_UNDEF_INT = -2147483648",
        "NCCL_CONFIG_INITIALIZER = 120 0",
        "ncclConfig_v23100.nvlsHostMode: 4 at 112",
        "decltype(ncclConfigExt::key).optionId: 4 at 4",
        "ncclCommProperties.commHash: 8 at 56",
        "ncclUniqueId: 128 aligned to 1",
        "pncclAllReduce: ",
    ] {
        assert!(theirs.lines().any(|line| line.starts_with(fact)), "no {fact} in:\n{theirs}");
    }
}

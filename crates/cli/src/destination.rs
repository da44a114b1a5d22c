//! Files that a command writes.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file that will be replaced whole or not at all.
pub struct Destination {
    given: PathBuf,
    /// Past any symbolic links; `None` for a device or a pipe, which is written as it is.
    replaced: Option<PathBuf>,
}

impl Destination {
    /// Fails now, before any long work, if `path` cannot be written or is one of the `inputs`.
    pub fn new(path: &Path, inputs: &[&Path]) -> Result<Self, String> {
        let refuse =
            |cause: &dyn std::fmt::Display| format!("cannot write {}: {cause}", path.display());
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let replaced = match fs::metadata(path) {
            Ok(file) if file.is_dir() => return Err(refuse(&"it is a directory")),
            Ok(file) if !file.is_file() => None,
            Ok(_) if inputs.iter().any(|input| identity(input) == identity(path)) => {
                return Err(refuse(&"it is an input of this command"));
            }
            Ok(_) => Some(fs::canonicalize(path).map_err(|error| refuse(&error))?),
            Err(_) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                return Err(refuse(&"it names a directory"));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Some(past_links(path)),
            Err(error) => return Err(refuse(&error)),
        };
        // The error itself would name the draft.
        replaced.as_deref().map(draft).transpose().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => refuse(&"its directory does not exist"),
            kind => refuse(&kind),
        })?;
        Ok(Self { given: path.to_owned(), replaced })
    }

    pub fn path(&self) -> &Path {
        &self.given
    }

    pub fn write(&self, text: &str) -> Result<(), String> {
        let write = || {
            let Some(path) = &self.replaced else { return fs::write(&self.given, text) };
            let mut draft = draft(path)?;
            draft.as_file_mut().write_all(text.as_bytes())?;
            if let Ok(old) = fs::metadata(path) {
                draft.as_file().set_permissions(old.permissions())?;
            }
            draft.persist(path).map(drop).map_err(io::Error::from)
        };
        write().map_err(|error| format!("cannot write {}: {error}", self.given.display()))
    }
}

/// Where a file that does not exist would be made. The system has found no loop on the way.
fn past_links(path: &Path) -> PathBuf {
    fs::read_link(path)
        .map_or_else(|_| path.to_owned(), |target| past_links(&path.with_file_name(target)))
}

/// Hidden, so that a library which loads the directory meanwhile passes it over.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let directory =
        path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    tempfile::Builder::new()
        .prefix(".oxccl")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)
}

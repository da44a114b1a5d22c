//! The file that `OXCCL_FABRIC` names.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use oxccl_plan::topology::FabricFile;

use super::error::{Code, Error, Result};

const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct LoadedFabric {
    path: PathBuf,
    pub file: FabricFile,
}

impl LoadedFabric {
    /// Fails unless the file is sound, and has the host of this name.
    pub fn load(path: &Path, host: &str) -> Result<Self> {
        let loaded = Self::read(path)?;
        loaded.file.check_host(host).map_err(|cause| loaded.refusal(cause))?;
        Ok(loaded)
    }

    /// Takes a sound file, whichever hosts it is for.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|cause| refusal(path, format!("cannot read it: {cause}")))? as u64
            > MAX_FILE_BYTES
        {
            let limit = MAX_FILE_BYTES >> 20;
            return Err(refusal(path, format!("it is larger than the limit of {limit} MiB")));
        }
        let file = FabricFile::read(&bytes);
        Ok(Self { path: path.into(), file: file.map_err(|cause| refusal(path, cause))? })
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        refusal(&self.path, cause)
    }
}

fn refusal(path: &Path, cause: impl Display) -> Error {
    Error::new(Code::InvalidUsage, format!("OXCCL_FABRIC={}: {cause}", path.display()))
}

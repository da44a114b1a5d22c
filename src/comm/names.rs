//! Names of algorithms as C strings that stay valid for the life of the process.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

use parking_lot::Mutex;

static NAMES: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());

pub fn intern(name: &str) -> &'static CStr {
    let name = CString::new(name).expect("file names hold no NUL");
    let mut names = NAMES.lock();
    names.get(name.as_c_str()).copied().unwrap_or_else(|| {
        let kept = &*Box::leak(name.into_boxed_c_str());
        names.insert(kept);
        kept
    })
}

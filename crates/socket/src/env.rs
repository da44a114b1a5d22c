//! How every setting is read. A variable that is empty counts as unset.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fmt::Display;

use crate::{Error, Result};

thread_local!(static NAMES_READ: RefCell<Option<Vec<String>>> = const { RefCell::new(None) });

/// Also gives the variables that `read` asked for, so that no list of them needs keeping.
pub fn names_read_by<T>(read: impl FnOnce() -> T) -> (T, Vec<String>) {
    NAMES_READ.set(Some(Vec::new()));
    (read(), NAMES_READ.take().unwrap_or_default())
}

pub fn raw(name: &str) -> Option<OsString> {
    // Thread-local storage is gone if the call comes from a destructor at exit.
    let _ = NAMES_READ.try_with(|names| names.borrow_mut().as_mut().map(|n| n.push(name.into())));
    std::env::var_os(name).filter(|value| !value.is_empty())
}

pub fn text(name: &str) -> Option<String> {
    Some(raw(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn parsed<T, E: Display>(
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let Some(value) = text(name) else { return Ok(None) };
    let refusal = |cause| Error::Setting(format!("bad setting {name}={value:?}: {cause}"));
    parse(&value).map(Some).map_err(refusal)
}

pub fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        number => parse_integer(number).map(|value| value != 0).ok_or("expected 0 or 1"),
    }
}

/// Decimal, or hexadecimal after `0x`.
pub fn parse_integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

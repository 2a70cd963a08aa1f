//! Reads variables in any letter case and with stray spaces. An empty one counts as unset.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub fn environment(name: &str) -> Option<OsString> {
    std::env::var_os(name)
}

pub struct Reader<'a> {
    variable: &'a dyn Fn(&str) -> Option<OsString>,
    pub warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(variable: &'a dyn Fn(&str) -> Option<OsString>) -> Self {
        Self { variable, warnings: Vec::new() }
    }

    fn trimmed(&self, name: &str) -> Option<OsString> {
        let text = (self.variable)(name)?;
        Some(OsStr::from_bytes(text.as_bytes().trim_ascii()).to_owned()).filter(|text| !text.is_empty())
    }

    /// `parse` is given lower case. If it fails, a warning says what was `expected`.
    pub fn value<T>(&mut self, name: &str, expected: impl Display, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let text = self.trimmed(name)?;
        let value = parse(text.to_string_lossy().trim().to_lowercase().as_str());
        if value.is_none() {
            self.warnings.push(format!("{name}={text:?} is ignored, and the default is used; it should be {expected}"));
        }
        value
    }

    /// A path keeps its letter case. It is made absolute, since the program may change its folder.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let text = self.trimmed(name)?;
        Some(std::path::absolute(&text).unwrap_or_else(|_| text.into()))
    }

    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Option<T> {
        let words = || choices.iter().map(|&(word, _)| word).collect::<Vec<_>>();
        let expected = fmt::from_fn(|f| f.write_str(&words().join(" or ")));
        self.value(name, expected, |text| choices.iter().find(|(word, _)| *word == text).map(|&(_, value)| value))
    }

    pub fn switch(&mut self, name: &str) -> Option<bool> {
        self.value(name, "on or off", parse_switch)
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = fmt::from_fn(|f| write!(f, "a number from {} to {}", range.start(), range.end()));
        self.value(name, expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    pub fn size(&mut self, name: &str) -> Option<usize> {
        self.value(name, "a whole number of bytes, such as 4096, 64K or 2G", parse_size)
    }
}

pub fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

/// `k`, `kb` and `kib` all mean 1024.
fn parse_size(text: &str) -> Option<usize> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = unit.strip_suffix("ib").or_else(|| unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == unit)?;
    digits.parse::<usize>().ok()?.checked_mul(1 << (10 * power))
}

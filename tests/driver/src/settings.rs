//! The `STAND_IN_` variables, which are read once.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::path::PathBuf;
use std::str::FromStr;

use crate::error::misuse;

pub struct Settings {
    /// The compute capability of each GPU.
    pub gpus: Vec<u32>,
    pub version: c_int,
    pub peers: bool,
    pub zeroed: bool,
    pub failure: Option<Failure>,
    pub log: Option<PathBuf>,
}

/// One call that is to fail, with no effect.
pub struct Failure {
    call: String,
    countdown: i64,
    code: c_int,
}

impl Failure {
    /// Counts a call, and returns its code if it is the one to fail.
    pub fn code_for(&mut self, call: &str) -> Option<c_int> {
        if self.call != call {
            return None;
        }
        self.countdown -= 1;
        (self.countdown == 0).then_some(self.code)
    }
}

fn number<T: FromStr>(word: &str) -> T {
    word.parse().unwrap_or_else(|_| misuse!("a STAND_IN_ variable has {word:?} where a number belongs"))
}

impl Settings {
    pub fn read() -> Self {
        let variable = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
        let failure = match Vec::from_iter(variable("STAND_IN_FAIL", "").split_whitespace())[..] {
            [] => None,
            [call, nth, code] => Some(Failure { call: call.into(), countdown: number(nth), code: number(code) }),
            _ => misuse!("STAND_IN_FAIL must be three words: CALL NTH CODE"),
        };
        Self {
            gpus: variable("STAND_IN_GPUS", "90").split_whitespace().map(number).collect(),
            version: number(&variable("STAND_IN_VERSION", "13000")),
            peers: number::<u8>(&variable("STAND_IN_PEERS", "1")) != 0,
            zeroed: variable("STAND_IN_ZEROED", "0") == "1",
            failure,
            log: std::env::var_os("STAND_IN_LOG").map(PathBuf::from),
        }
    }
}

//! The two reasons to refuse what a program passes.

use ferry_model::DecodeError;

pub const NEWER_HELP: &str = "use a newer ferry, or build with clang or Flang 23 or older";

#[cold]
pub fn newer(what: &str, found: u32, newest: u32) -> DecodeError {
    let what = format!("the program uses {what} version {found}, and this ferry knows versions up to {newest}");
    DecodeError { what, help: NEWER_HELP }
}

#[cold]
pub fn malformed(part: &str) -> DecodeError {
    let help = "rebuild the program; its offload data is damaged";
    DecodeError { what: format!("the program's {part} is malformed"), help }
}

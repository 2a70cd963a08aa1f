//! Which release of LLVM an image's side of the interface is from.

use ferry_device::{Cause, DeviceError, Result};

/// The generations of the client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// It has opcodes of 16 bits, and its symbol is a pointer to it.
    Llvm19,
    Llvm20,
    /// It has a doorbell, which it leaves alone while that is zero.
    Llvm23,
}

impl Client {
    /// By the size of `__llvm_rpc_client`.
    pub fn of_size(size: usize) -> Result<Self> {
        match size {
            552 => Ok(Self::Llvm20),
            2096 => Ok(Self::Llvm23),
            _ => Err(Self::unknown(&format!("has {size} bytes"))),
        }
    }

    pub fn unknown(why: &str) -> DeviceError {
        DeviceError::with_help(
            format!("the image's client of LLVM's RPC interface {why}, and ferry serves those of LLVM 19 to 23"),
            "build with one of those, or run the program without ferry",
        )
        .caused_by(Cause::Unsupported)
    }
}
